"""The dashboard and the read-only API. Importing this loads no web framework."""

from gpuplan.web.access import require_safe

__all__ = ["require_safe"]
