"""Studies: a grid of jobs, variants and seeds, and one report."""
