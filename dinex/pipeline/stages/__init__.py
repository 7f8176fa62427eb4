"""Construction of each job's stages."""
