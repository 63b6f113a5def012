"""Runs the processes that tasks have of their own: programs, functions, and MPI ranks of either."""
