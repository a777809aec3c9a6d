"""How long a job would take, on how many GPUs and at what cost, before anyone submits it."""
