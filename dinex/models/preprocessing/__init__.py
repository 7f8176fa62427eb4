"""Conversion of rows into model inputs."""
