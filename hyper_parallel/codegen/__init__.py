"""Reading and writing model code."""
