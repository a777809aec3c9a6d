"""The database, and the small files in the state folder that must work without it."""
