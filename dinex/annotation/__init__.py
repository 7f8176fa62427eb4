"""A teacher model writes the explanations and labels that rows lack."""
