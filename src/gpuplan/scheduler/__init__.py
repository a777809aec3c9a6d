"""The scheduling cycle: a snapshot and forecasts in, actions out. It has no clock and no I/O.

The controller calls it on a live cluster, and a replay on a simulated one. Its tuning constants are in
`parameters`, and the policies that it is compared with are in `baselines`. Read `cycle` first, and then:

- What is known: `context`, `queue`, `fair_share`, `service_targets`, `risk`.
- What is decided on, and what is kept for the next cycle: `cluster_state`, `state`.
- What must be done: `safeguards`, `obligations`, `reservations`.
- Stopping jobs: `victims`, `preemption`, `resizing`.
- The problem: `problem` and `limits`. Its objective is in `optimizer.live.problem`.
- The heuristic: `heuristic`, `dispatch`. The MILP: `proposals`.
- Finding a block: `admission`, `lending`, `packing`, `contention`.
- Ordering a queue that Slurm starts: `ranking`.
- What people see: `drawing`, `start_estimates`.
"""
