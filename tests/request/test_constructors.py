import inspect
import pydoc

import pytest

from mpicluster import MPICluster, batch
from mpicluster.request import options

pytestmark = pytest.mark.usefixtures("no_site")


@pytest.mark.parametrize("system", batch.names())
def test_help_shows_every_keyword(system):
    constructor = getattr(MPICluster, system)
    expected = {f"{system}_extra" if key == "extra" else key for key in options.CLUSTER_OPTIONS}
    expected -= {"resubmit"}  # which needs `run --detach`
    if system == "local":
        expected -= {"account", "queue", "local_extra"}
    assert set(inspect.signature(constructor).parameters) == expected
    assert "nworkers=1" in pydoc.render_doc(constructor)


def test_the_defaults_that_help_shows_are_the_real_ones():
    shown = {name: p.default for name, p in inspect.signature(MPICluster.slurm).parameters.items()}
    spelled_out = MPICluster.slurm(**shown | {"submit": False})
    assert spelled_out._record.request == MPICluster.slurm(submit=False)._record.request
