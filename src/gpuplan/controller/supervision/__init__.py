"""The child processes and servers that gpuplan starts, restarts and stops."""
