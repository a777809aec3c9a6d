"""The child processes and servers that gpuplan starts, restarts and stops."""

from gpuplan.environment import set_library_defaults

set_library_defaults()
