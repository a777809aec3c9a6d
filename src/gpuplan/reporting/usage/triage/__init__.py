"""Why each poorly used job is so, and which recurring jobs have worsened."""

from gpuplan.reporting.usage.triage.tables import section

__all__ = ["section"]
