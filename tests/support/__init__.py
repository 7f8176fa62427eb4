"""Helpers, samples and mock servers that the tests share."""
