import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import until
from systems import output

import mpicluster


@pytest.fixture
def gridengine(system, need):
    """The test site's Grid Engine: these tests know its nodes, and some add to its settings."""
    need("site", "SLURM_SITE_INSIDE" in os.environ)
    return system


class Additions:
    """Objects of a test's own in the configuration, all removed after it."""

    def __init__(self, stack):
        self._stack = stack

    def _load(self, option, text):
        Path("object").write_text(text + "\n")
        output("qconf", option, "object")

    def _copy(self, kind, original, name, settings):
        lines = output("qconf", f"-s{kind}", original).replace("\\\n", "").splitlines()
        values = dict(line.split(None, 1) for line in lines) | settings
        self._load(f"-A{kind}", "\n".join(f"{key} {value}" for key, value in values.items()))
        self._stack.callback(output, "qconf", f"-d{kind}", name)

    def environment(self, name, rule):
        self._copy("p", "mpi", name, {"pe_name": name, "allocation_rule": rule})

    def queue(self, name, **settings):
        self._copy("q", "all.q", name, {"qname": name, **settings})
        until(lambda: not output("qstat", "-f", "-qs", "u", "-q", name).count(f"{name}@"))

    def resources(self, *rows):
        before = output("qconf", "-sc")
        self._load("-Mc", "\n".join([before, *rows]))
        self._stack.callback(self._load, "-Mc", before)

    def project(self, name):
        self._load("-Aprj", f"name {name}\noticket 0\nfshare 0\nacl NONE\nxacl NONE")
        self._stack.callback(output, "qconf", "-dprj", name)


@pytest.fixture
def add(gridengine, request):
    assert "alone" in request.keywords, "other tests' jobs would use what is added"
    with ExitStack() as stack:
        yield Additions(stack)
        mpicluster.stop(all=True)
        gridengine.clear_up()
