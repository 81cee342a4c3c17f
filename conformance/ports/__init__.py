"""The port contract, and the ports that come with the plugin."""
