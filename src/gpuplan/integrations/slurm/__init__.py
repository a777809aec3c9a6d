"""Slurm, observed and controlled through its own commands, and the exports of `sacct`.

`manager` is the way in. The other modules, by stage:

- Reading: `reading` runs the `commands`, whose output becomes `jobs`, `nodes`, `site` and `limits`.
- Observing: `snapshot` builds on `pool_nodes`, `fit`, `dependencies` and `causes`.
- A queue with `control: priority`: `priority` sets the SiteFactors that `levels` chooses.
- A queue with `control: hold`: `actions`, `stops` and `holds` change jobs, and keep `notes` on them.
- The accounting goes from `sacct_text` through `sacct_records` to `sacct_jobs`. A user's file enters at
  `sacct_export`, and a live cluster's ended jobs at `history`.
"""
