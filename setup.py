"""All is in setup.cfg. But an editable install gets etc/dask only if it finds `has_data`."""

from setuptools import Distribution, setup


class WithData(Distribution):
    has_data = Distribution.has_data_files


setup(distclass=WithData)
