"""How a node is divided among its workers, and which of its interfaces they use."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpicluster.base.errors import ClusterError
from mpicluster.base.units import GIB, MIB
from mpicluster.net import network
from mpicluster.node import shares

NODE = {
    "lo": "127.0.0.1",
    "docker0": "172.17.0.1",
    "br-0123456789ab": "172.18.0.1",
    "eno2": "169.254.0.2",
    "eth0": "10.0.0.1",
    "eth1": "10.1.0.1",
    "ib0": "10.2.0.1",
}


@given(st.integers(1, 256), st.integers(1, 64), st.integers(100 * MIB, 2**42), st.booleans())
def test_workers_share_all_cpus_and_leave_memory_for_the_rank_and_head(cpus, count, memory, head):
    parts = shares.divide(cpus, shares.memory_for_workers(memory, head), None, count, {})
    threads = [part.threads for part in parts]
    assert (len(parts), sum(threads)) == (count, max(cpus, count))
    assert max(threads) - min(threads) <= 1
    assert 0.69 * memory < sum(part.memory for part in parts) < memory
    assert shares.memory_for_workers(memory, True) < shares.memory_for_workers(memory, False)


def test_auto_is_dasks_own_split():
    assert [part.threads for part in shares.divide(16, GIB, None, "auto", {})] == [4] * 4


@pytest.mark.parametrize(
    ("gpus", "given_to_job", "devices"),
    [
        (4, "4,5,6,7", ["4,6", "5,7"]),
        (1, "3", ["3", "3"]),
        (2, "", ["0", "1"]),
        (0, "0", [None] * 2),
    ],
)
def test_the_jobs_gpus_are_divided_among_its_workers(gpus, given_to_job, devices):
    parts = shares.divide(2, GIB, gpus, 2, {"CUDA_VISIBLE_DEVICES": given_to_job})
    assert [part.env.get("CUDA_VISIBLE_DEVICES") for part in parts] == devices


@pytest.mark.parametrize("kind", ["lustre", "fuse.glusterfs", "tmpfs"])
def test_spill_goes_to_a_private_folder_on_the_nodes_own_disk(folder, monkeypatch, kind):
    mounts = []
    for variable, fstype in (("LOCAL_SCRATCH", kind), ("TMPDIR", "xfs")):
        (folder / variable).mkdir()
        monkeypatch.setenv(variable, str(folder / variable))
        mounts.append(SimpleNamespace(mountpoint=str(folder / variable), fstype=fstype))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    scratch = Path(shares.make_scratch(None))
    assert (scratch.parent, scratch.stat().st_mode & 0o777) == (folder / "TMPDIR", 0o700)


def test_a_configured_place_for_spill_may_name_a_variable_of_the_node(folder, monkeypatch):
    monkeypatch.setenv("FAST", str(folder))
    assert Path(shares.make_scratch("$FAST/new")).parent == folder / "new"


@pytest.mark.parametrize(
    ("own", "wanted", "order"),
    [
        (NODE, None, ["ib0", "eth1", "eth0"]),
        (NODE, "eth0", ["eth0", "ib0", "eth1"]),
        (NODE, "absent here", ["ib0", "eth1", "eth0"]),
        ({"lo": "127.0.0.1", "br-ex": "10.0.0.1"}, None, ["br-ex"]),
        ({"lo": "127.0.0.1", "docker0": "172.17.0.1"}, None, ["lo"]),
    ],
)
def test_the_users_interface_comes_first_then_a_fabric_then_the_hosts_own(
    own, wanted, order, monkeypatch
):
    monkeypatch.setattr(network, "_named_address", lambda: NODE["eth1"])
    assert list(network.to_listen_on(own, wanted)) == order


def test_a_node_that_lacks_the_interface_is_named_with_what_it_has():
    nodes = {"node1": NODE, "node2": {"lo": "127.0.0.1", "eth0": "10.0.0.2"}}
    assert network.common(NODE, nodes) == ["lo", "eth0"]
    network.require("eth0", nodes)
    with pytest.raises(ClusterError, match="node2 has no interface 'ib0'; it has lo, eth0"):
        network.require("ib0", nodes)
