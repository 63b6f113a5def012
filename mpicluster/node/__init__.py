"""The job's first process, and the rank that it starts on each node."""
