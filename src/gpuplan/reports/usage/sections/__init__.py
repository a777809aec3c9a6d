"""The sections of the usage report. `gpuplan.reports.usage.report` lists them in order."""
