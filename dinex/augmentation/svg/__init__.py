"""SVG: rewriting explanations with a language model."""
