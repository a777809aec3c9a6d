"""The configuration file and problem files, read into validated settings and problems."""
