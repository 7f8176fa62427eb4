"""Metrics of predictions and explanations."""
