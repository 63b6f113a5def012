"""All that touches the private names of Dask, Tornado or multiprocessing, and every patch."""
