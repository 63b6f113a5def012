"""Mends the addresses in Dask's Info pages."""

from distributed.http.scheduler import info


def keep_statics_below_prefix() -> None:
    """Dask's pages look for their scripts one folder too high, and so drop the link's token."""
    info.rel_path_statics["rel_path_statics"] = "../.."
