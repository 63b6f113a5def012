"""Hands out cores and GPUs to the tasks that ask for them."""
