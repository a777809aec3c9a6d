"""Slurm, observed and controlled through its own commands, and the exports of `sacct`.

`manager` is the way in. It runs `commands`, makes a `snapshot` of their replies, and carries out a cycle's
`actions`. The accounting goes from `sacct_text` to `sacct_records`, and a user's file on to `sacct_export`.
"""
