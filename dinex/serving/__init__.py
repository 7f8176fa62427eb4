"""The Ray Serve application, and its demo page."""
