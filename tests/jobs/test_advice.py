import pytest

from mpicluster.base.units import GIB
from mpicluster.jobs import advice
from mpicluster.request import GroupRequest, Resources
from mpicluster.store.formats import GroupReport

WELL_USED = {"cpus": 32, "cpu_seconds": 32 * 900, "memory": 64 * GIB, "peak_memory": 40 * GIB}
ONE_CORE = {"cpu_seconds": 1000}


def said(seconds=1000, memory=64 * GIB, gpus=None, **used):
    request = GroupRequest((Resources(memory=memory, gpus=gpus),))
    run = advice.Run(GroupReport(**WELL_USED | used), seconds, 1)
    return advice.lines({"default": (request, [run])})


@pytest.mark.parametrize(
    ("used", "words"),
    [
        ({}, []),
        ({"peak_memory": 3 * GIB}, ['memory="6G" would do']),
        ({"peak_memory": 3 * GIB, "memory": None}, []),
        (ONE_CORE, ["idle for 97%"]),
        (ONE_CORE | {"gpus": 4}, []),
        (ONE_CORE | {"seconds": 60}, []),
        (ONE_CORE | {"gil_seconds": 900}, ["processes=32"]),
        (ONE_CORE | {"peak_spill": 30 * GIB, "peak_memory": GIB}, ["spilled up to 30G", "idle"]),
    ],
)
def test_advice_is_given_only_where_it_is_clear(used, words):
    lines = said(**used)
    assert len(lines) == len(words)
    assert all(word in line for word, line in zip(words, lines, strict=True))
