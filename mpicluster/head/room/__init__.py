"""Hands out cores, memory and GPUs to the tasks that have processes of their own."""
