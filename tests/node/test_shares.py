"""How a node is divided among its workers, and which of its interfaces they use."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpicluster.base import memory_kills
from mpicluster.base.units import GIB, MIB
from mpicluster.batch import Job
from mpicluster.errors import ClusterError
from mpicluster.hosting import gpus
from mpicluster.net import network, node_sizes
from mpicluster.net.messages import Team, WorkerDied, WorkerOutOfMemory
from mpicluster.node.host import memory_watch, shares, spill
from mpicluster.node.host.nannies import MemoryKills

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
    available = node_sizes.memory_for_workers(memory, head)
    parts = shares.divide(shares.Cpus(cpus, cpus), available, 0, count)
    threads = [part.threads for part in parts]
    assert (len(parts), sum(threads)) == (count, max(cpus, count))
    assert max(threads) - min(threads) <= 1
    assert [core for part in parts for core in part.cores] == list(range(cpus))
    assert 0.69 * memory < sum(part.memory for part in parts) < memory


@pytest.mark.parametrize(
    ("processes", "cpus", "memory", "has_gpus", "workers"),
    [
        (None, 128, 240, False, 16),
        (None, 128, 9, False, 4),
        (None, 2, 1, False, 1),
        (None, 128, 240, True, 1),
        ("auto", 16, 1, True, 4),
        (3, 128, 1, False, 3),
    ],
)
def test_the_default_is_dasks_split_as_far_as_memory_allows(
    processes, cpus, memory, has_gpus, workers
):
    assert node_sizes.workers(processes, cpus, memory * GIB, has_gpus) == workers


TWO_THREADS = [[0, 4], [1, 5], [2, 6], [3, 7]]


@pytest.mark.parametrize(
    ("claimed", "usable", "one_thread", "counted"),
    [
        (8, TWO_THREADS, False, (8, 4, TWO_THREADS)),
        (8, TWO_THREADS, True, (4, 4, [[0], [1], [2], [3]])),
        (4, [[0], [1], [2], [3]], False, (4, 4, [[0], [1], [2], [3]])),
        (2, TWO_THREADS, False, (2, 2, ())),  # it shares them with other jobs
        (16, TWO_THREADS, False, (16, 8, ())),  # the node has fewer than it claims
    ],
)
def test_cores_are_physical_and_bound_only_if_they_are_the_jobs(
    claimed, usable, one_thread, counted
):
    assert shares.count_cpus(claimed, usable, one_thread, lambda: claimed // 2) == counted


def test_a_worker_may_pass_its_share_while_the_node_has_room():
    limits = memory_watch.limits({1: 9 * GIB, 2: GIB}, 20 * GIB)
    assert limits == {1: 18 * GIB, 2: 10 * GIB}


def test_a_full_node_ends_what_is_idle_and_then_what_is_furthest_beyond_its_reservation():
    within = memory_watch.User(Team(memory=9 * GIB), [1], 8 * GIB)
    worker, idle = memory_watch.User(2, [2], GIB), memory_watch.User(Team(is_idle=True), [3], MIB)
    assert memory_watch.victim([within, worker, idle]) is idle
    assert memory_watch.victim([within, worker]) is worker


def divided(number, workers, env):
    parts = shares.divide(shares.Cpus(workers, workers), GIB, number, workers)
    return [gpus.variables(number, env, part.gpus) for part in parts]


@pytest.mark.parametrize(
    ("number", "given_to_job", "devices"),
    [(4, "4,5,6,7", ["4,6", "5,7"]), (1, "3", ["3", "3"]), (2, "", ["0", "1"])],
)
def test_the_jobs_gpus_are_divided_among_its_workers(number, given_to_job, devices):
    parts = divided(number, 2, {"CUDA_VISIBLE_DEVICES": given_to_job})
    assert [part["CUDA_VISIBLE_DEVICES"] for part in parts] == devices


CUDA, ROCR, ZE = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"


def seen_by(vendor, env):
    """ROCm applies its own variable, and then CUDA's as places in what is left."""
    if vendor != ROCR:
        return env[vendor].split(",")
    devices = env[ROCR].split(",")
    return [devices[int(place)] for place in env[CUDA].split(",")] if CUDA in env else devices


@pytest.mark.parametrize("vendor", [CUDA, ROCR, ZE])
@pytest.mark.parametrize("given_to_job", ["all three", "its own", "none"])
def test_each_worker_sees_its_own_gpus_whatever_their_vendor(monkeypatch, vendor, given_to_job):
    monkeypatch.setattr(gpus, "_vendors_variable", lambda: vendor)
    names = {"all three": [CUDA, ROCR, ZE], "its own": [vendor], "none": []}[given_to_job]
    parts = divided(4, 2, dict.fromkeys(names, "0,1,2,3"))
    whole = dict.fromkeys(names, "0,1,2,3")
    assert [seen_by(vendor, whole | part) for part in parts] == [["0", "2"], ["1", "3"]]


@pytest.mark.parametrize("vendor", [CUDA, ROCR, ZE])
def test_where_the_vendor_cannot_be_told_the_division_suits_all(monkeypatch, vendor):
    monkeypatch.setattr(gpus, "_vendors_variable", lambda: None)
    whole = dict.fromkeys([CUDA, ROCR, ZE], "0,1")
    assert [seen_by(vendor, whole | part) for part in divided(2, 2, whole)] == [["0"], ["1"]]


@pytest.mark.parametrize(
    ("kinds", "extra", "chosen"),
    [
        ({"LOCAL_SCRATCH": "fuse.glusterfs", "TMPDIR": "xfs"}, (), "TMPDIR"),
        ({"SLURM_TMPDIR": "xfs", "TMPDIR": "xfs"}, (), "SLURM_TMPDIR"),
        ({"TMPDIR": "tmpfs", "SCRATCH": "lustre"}, (), "SCRATCH"),
        ({"TMPDIR": "tmpfs"}, (), "job"),
        ({"TMPDIR": "tmpfs", "job": "tmpfs"}, (), "TMPDIR"),
        ({"PBS_JOBFS": "xfs"}, (), "job"),
        ({"PBS_JOBFS": "xfs"}, ("-l jobfs=10GB",), "PBS_JOBFS"),
    ],
)
def test_spill_goes_to_the_nodes_own_disk_then_a_shared_one_and_last_to_memory(
    folder, monkeypatch, kinds, extra, chosen
):
    for variable in ("SLURM_TMPDIR", "LOCAL_SCRATCH", "PBS_JOBFS", "TMPDIR", "SCRATCH"):
        monkeypatch.delenv(variable, raising=False)
    mounts = [SimpleNamespace(mountpoint="/", fstype="tmpfs")]
    for variable, fstype in ({"job": "nfs4"} | kinds).items():
        (folder / variable).mkdir()
        monkeypatch.setenv(variable, str(folder / variable))
        mounts.append(SimpleNamespace(mountpoint=str(folder / variable), fstype=fstype))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    made = Path(spill.make_folder(None, Job("", folder / "job", "", extra=extra)))
    assert (made.parent, made.stat().st_mode & 0o777) == (folder / chosen, 0o700)


def test_a_configured_place_for_spill_may_name_a_variable_of_the_node(folder, monkeypatch):
    monkeypatch.setenv("FAST", str(folder))
    assert Path(spill.make_folder("$FAST/new", Job("", folder, ""))).parent == folder / "new"


@pytest.mark.parametrize(
    ("membership", "counter"),
    [
        ("0::/job/step/task", "job/step/memory.events"),
        ("4:memory:/job\n0::/", "memory/job/memory.oom_control"),
    ],
)
def test_a_sigkill_is_for_memory_only_if_the_cgroup_counted_it(
    folder, monkeypatch, membership, counter
):
    monkeypatch.setattr(memory_kills, "_PROCESSES", folder)
    monkeypatch.setattr(memory_kills, "_ROOT", folder)
    Path("self").mkdir()
    Path("self/cgroup").write_text(membership)
    Path(counter).parent.mkdir(parents=True)
    Path(counter).write_text("oom_kill_disable 0\noom_kill 2\n")
    kills, killed, crashed = MemoryKills(), WorkerDied("a", -9), WorkerDied("b", -11)
    assert kills.explain(killed, GIB) == [killed]
    Path(counter).write_text("oom_kill_disable 0\noom_kill 3\n")
    assert kills.explain(crashed, GIB) == [crashed]
    assert kills.explain(killed, GIB) == [WorkerOutOfMemory("a", GIB), killed]
    assert kills.explain(killed, GIB) == [killed]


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
