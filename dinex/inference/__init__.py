"""Batch inference with trained and pretrained models. Nothing here starts Ray."""
