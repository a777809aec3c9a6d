"""From a sheet to the table of jobs, of demand or of utilization."""
