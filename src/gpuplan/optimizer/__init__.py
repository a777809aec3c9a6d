"""The solvers: a problem in, a checked plan out.

For a problem file, whose run times and demand are certain, `planner` is the way in. `heuristic` answers at
once, `milp` improves on its answer, and `fifo` is the baseline for both. The scheduler's own problem, which
is uncertain, is in `live`. `explanations` says why jobs wait, for both.
"""
