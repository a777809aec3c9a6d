"""Forecasts of jobs' run times and of services' demand, and estimates for jobs not yet submitted."""
