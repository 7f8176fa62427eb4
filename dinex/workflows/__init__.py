"""What the commands do, from their inputs to their published outputs."""
