"""The inner loops of the heuristic, which `jit` compiles. They allocate nothing and see only arrays."""
