"""Runs each pool by its policy."""
