"""When the jobs that do not start now are expected to, and what they wait for."""
