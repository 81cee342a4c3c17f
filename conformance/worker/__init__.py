"""What runs on a rank: building the port, running programs on it, and tracing."""
