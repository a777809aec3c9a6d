"""Run times and memory from arithmetic, for jobs that describe themselves."""
