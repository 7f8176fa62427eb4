"""A CPU decoding engine that pads only inside attention and drops finished rows from the batch."""
