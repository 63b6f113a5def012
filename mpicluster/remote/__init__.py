"""Reaches a centre's own mpicluster from a laptop, through the system's ssh."""
