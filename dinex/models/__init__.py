"""Networks, their preprocessing, and the model directory format."""
