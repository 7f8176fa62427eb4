"""The Python entries to the workflows that the commands run."""
