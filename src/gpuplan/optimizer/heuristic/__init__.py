"""The fast solver: it builds a plan from an order of jobs, and searches for a better order."""
