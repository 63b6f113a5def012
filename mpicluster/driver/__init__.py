"""What runs in the user's process: waiting for a cluster, and watching it."""
