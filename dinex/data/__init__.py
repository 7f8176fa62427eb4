"""The record type, and reading, splitting and writing rows."""
