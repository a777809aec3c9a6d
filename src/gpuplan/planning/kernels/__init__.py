"""The compiled inner loops of the fast planner. They allocate nothing and see only arrays."""
