"""One module or package for each batch system."""
