"""From the bytes of a file to a sheet of text, and from a sheet to the job table."""
