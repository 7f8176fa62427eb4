"""HTML reports and console summaries."""
