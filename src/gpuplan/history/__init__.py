"""Users' job and demand files, read into validated tables."""
