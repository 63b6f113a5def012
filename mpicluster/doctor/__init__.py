"""A tiny real job that tests a site."""
