"""The solvers: a problem in, a checked plan out. `planner` is the way in.

`heuristic` answers at once, `milp` improves on its answer, and `fifo` is the baseline for both.
"""
