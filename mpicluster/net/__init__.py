"""Keys, network interfaces, and calls to the head."""
