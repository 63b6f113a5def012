import pytest
from head.world import World


@pytest.fixture
def world(in_memory, monkeypatch):
    return lambda **keywords: World(
        in_memory, monkeypatch, **{"head_options": {"walltime": "10h"}} | keywords
    )
