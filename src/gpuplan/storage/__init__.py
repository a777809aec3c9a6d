"""The database and MLflow."""
