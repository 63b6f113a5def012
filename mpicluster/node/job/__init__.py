"""The job's first process: starts the ranks and the script, and gives the exit status."""
