"""Running the reference, and the bounds that follow from its rounding."""
