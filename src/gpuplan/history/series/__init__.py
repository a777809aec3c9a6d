"""Demand and utilization over time, from tables, request logs and saved Prometheus replies."""
