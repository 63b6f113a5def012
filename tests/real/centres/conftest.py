"""These run on a test site that was started with `--centre`, whose name is in its folder."""

import os
from pathlib import Path

import pytest

_NAMED = (
    Path(os.environ.get("SLURM_CONF", "/")).with_name("centre")
    if "SLURM_CONF" in os.environ
    else None
)
CENTRE = _NAMED.read_text().strip() if _NAMED and _NAMED.exists() else None


def pytest_collection_modifyitems(items):
    """Those of other centres are left out, so that any skip is a fault."""

    def is_elsewhere(item):
        marker = item.get_closest_marker("centres")
        return marker and (CENTRE is None or (marker.args and CENTRE not in marker.args))

    items[:] = [item for item in items if not is_elsewhere(item)]


@pytest.fixture
def centre(slurm):
    return CENTRE


@pytest.fixture
def notices():
    import logging.handlers

    from mpicluster.base.notices import logger

    handler = logging.handlers.BufferingHandler(1000)
    logger.addHandler(handler)
    yield lambda: "\n".join(entry.getMessage() for entry in handler.buffer)
    logger.removeHandler(handler)
