"""File formats, read a row at a time."""
