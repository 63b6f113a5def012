"""Mends the addresses in Dask's Info pages."""

from distributed.http.scheduler import info

from . import compatibility, needed_names


def keep_statics_below_prefix() -> None:
    """Dask's pages look for their scripts one folder too high, and so drop the link's token."""
    compatibility.require(needed_names.FOR_INFO_PAGES)
    info.rel_path_statics["rel_path_statics"] = "../.."
