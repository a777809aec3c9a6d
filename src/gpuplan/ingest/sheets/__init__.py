"""From the bytes of a file to a sheet of text, and from a column of text to its values."""
