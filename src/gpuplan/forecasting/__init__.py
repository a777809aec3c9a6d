"""Forecasts of run time and of demand."""
