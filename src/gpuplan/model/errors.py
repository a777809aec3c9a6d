"""The failures that reach users as a message, not a traceback."""


class GpuplanError(Exception):
    """Something that the user can put right. The message says what, and how."""


class InputError(GpuplanError, ValueError):
    """A file or an argument is wrong. The message names the file, the row or field, and the fix."""


class SolverError(GpuplanError):
    """A MILP solver crashed, or found nothing. The heuristic's plan is used instead."""


class OutageError(GpuplanError):
    """An outside system did not answer, or refused. Trying again later may work."""
