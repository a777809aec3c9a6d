"""Committing, retraining and the servers around them."""
