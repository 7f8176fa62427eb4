"""The schemas and loaders of job and study files."""
