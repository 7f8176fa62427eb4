"""Local files, hub datasets and named datasets."""
