"""The webhook, which reports stopped jobs, jobs that cannot start, budgets and alerts.

It runs in the web server's process and only reads the database, so it cannot delay a cycle, and it outlives
the planner. `news` finds what to report, `messages` words it, and `sender` delivers it.
"""
