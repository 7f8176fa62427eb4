"""Text generation engines, which all implement the `Engine` protocol."""
