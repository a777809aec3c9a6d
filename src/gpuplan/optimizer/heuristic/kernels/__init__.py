"""The compiled inner loops of the heuristic. They allocate nothing and see only arrays."""
