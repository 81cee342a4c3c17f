"""What a recipe's factories would put into a model."""
