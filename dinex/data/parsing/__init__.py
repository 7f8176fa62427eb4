"""Conversion of a file's records into rows."""
