"""SSS, SVG and the baseline methods that add explanations to a corpus."""
