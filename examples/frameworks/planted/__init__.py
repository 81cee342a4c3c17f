"""The ports of this folder, each with one mistake planted in it."""
