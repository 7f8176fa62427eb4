"""The training loop that all models share, and each model's training task."""
