"""A cluster's jobs: their scripts, their submission, how they are and why they ended."""
