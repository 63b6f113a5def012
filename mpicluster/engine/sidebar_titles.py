"""Adds a remark to a cluster's title in Dask's sidebar, which has no other place for words."""

import sys

from . import compatibility, needed_names

_MODULE = "dask_labextension.manager"
_SEPARATOR = " — "


def check() -> None:
    """Refuse a version of the sidebar that keeps its titles in another way."""
    if _MODULE in sys.modules:
        compatibility.require(needed_names.FOR_SIDEBAR)


def remark_on(cluster: object, remark: str) -> None:
    """Replace the earlier remark. Call it on the Jupyter server's loop."""
    module = sys.modules.get(_MODULE)
    if module is None:
        return
    titles = module.manager._cluster_names
    for key, listed in module.manager._clusters.items():
        if listed is cluster:
            name = titles[key].partition(_SEPARATOR)[0]
            titles[key] = f"{name}{_SEPARATOR}{remark}" if remark else name
