"""The live problem, which counts GPUs by pool over a week, and what solves it. Begin with `problem`."""
