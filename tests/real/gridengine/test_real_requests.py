"""What a request becomes on a real Grid Engine, and what is refused."""

import glob
import os
import re
from pathlib import Path

import psutil
import pytest
import tasks
from distributed import Client
from support import ended, fake_command, until
from systems import output

from mpicluster import ClusterFailed, InvalidRequest, MPICluster, SubmissionRefused

pytestmark = pytest.mark.parametrize("system", ["gridengine"], indirect=True)


def directives(system, **keywords):
    script = system.start(submit=False, **keywords).job_script
    return re.findall(r"^#\$ (.*)", script, re.M)


def slots_by_host(job_id):
    rows = output("qstat", "-f", "-s", "r")
    blocks = re.findall(r"^\S+@(\S+) .*\n((?: .*\n?)*)", rows, re.M)
    return {
        host: int(row.split()[-1])
        for host, jobs in blocks
        for row in jobs.splitlines()
        if row.split()[0] == job_id
    }


def workers(client):
    return list(client.scheduler_info(n_workers=-1)["workers"].values())


@pytest.mark.parametrize("mpi", ["MPICH", "Open MPI"])
def test_each_node_has_its_slots_and_its_workers_outlive_a_suspension(gridengine, mpi):
    library = mpi == "Open MPI" and glob.glob("/usr/lib/*/libmpi.so.40")[0]
    env = {"MPI4PY_LIBMPI": library} if library else {}
    cluster = gridengine.start(nworkers=2, cpus_per_task=2, env=env)
    client, job_id = Client(cluster), cluster.job_id
    cluster.wait()
    assert ("mpiexec.openmpi" in cluster.logs()) == bool(library)
    assert slots_by_host(job_id) == dict.fromkeys(client.run(tasks.host).values(), 2)
    assert [worker["nthreads"] for worker in workers(client)] == [2, 2]

    processes = client.run(os.getpid)
    output("qmod", "-sj", job_id)
    until(lambda: gridengine.state(job_id) == "s")
    output("qmod", "-usj", job_id)
    until(lambda: gridengine.state(job_id) == "r")
    assert client.run(os.getpid) == processes
    assert client.submit(sum, client.map(abs, range(-10, 0))).result() == 55

    client.close()
    cluster.close()
    assert not gridengine.has_job(job_id)
    record = until(lambda: os.popen(f"qacct -m -j {job_id} 2>/dev/null").read())
    assert re.search(r"failed +0 *\nexit_status +0", record)


@pytest.mark.alone
def test_by_default_a_job_takes_every_slot_of_its_nodes(gridengine):
    cluster = gridengine.start(nworkers=2, cpus_per_task=None, job_extra="sleep 600")
    assert list(until(lambda: slots_by_host(cluster.job_id)).values()) == [48, 48]
    gridengine.cancel(cluster.job_id)


@pytest.mark.alone
def test_the_sites_own_environments_resources_and_projects_are_used(gridengine, add):
    add.resources(
        "mem mem MEMORY <= YES YES 300M 0",
        "gpu gpu INT <= YES YES 0 0",
        "alone alone BOOL EXCL YES YES 0 0",
    )
    for name, rule in {"pairs": "2", "smp": "$pe_slots", "fill": "$fill_up"}.items():
        add.environment(name, rule)
    add.project("ab1234")
    add.queue(
        "short.q",
        pe_list="pairs smp fill",
        slots=4,
        h_rt="01:00:00",
        complex_values="mem=8G,gpu=4,alone=true",
    )

    def asks(**keywords):
        return set(directives(gridengine, queue="short.q", **keywords))

    assert {"-pe pairs 6", "-l mem=512M"} <= asks(nworkers=3, cpus_per_task=2)
    assert {"-pe smp 3", "-l mem=342M", "-l gpu=1"} <= asks(cpus_per_task=3, gpus=3)
    assert {"-pe fill 8", "-l alone=true"} <= asks(nworkers=2, cpus_per_task=None)
    assert "-pe smp 2" in asks(cpus_per_task=2, gridengine_extra="-pe smp")
    assert "-P ab1234" in asks(account="ab1234")
    assert "-A label" in asks(account="label")
    for keywords, words in [
        ({"walltime": "2h"}, "above the limit of its queue, 01:00:00"),
        ({"memory": ["1G", "9G"]}, "never start .* memory=9G"),
        ({"cpus_per_task": 2, "gpus": 1}, "gpu is counted per slot"),
        ({"nworkers": 2, "cpus_per_task": 3}, r"No parallel environment .* pairs \(2\)"),
    ]:
        with pytest.raises(SubmissionRefused, match=words):
            asks(**keywords)

    cluster = gridengine.start(queue="short.q", nworkers=2, cpus_per_task=2, memory=None)
    client = Client(cluster)
    cluster.wait()
    assert list(slots_by_host(cluster.job_id).values()) == [2, 2]
    assert all(300 * 2**20 < worker["memory_limit"] < 600 * 2**20 for worker in workers(client))


def test_forked_workers_can_use_their_memory_where_the_site_counts_address_space(
    gridengine, monkeypatch
):
    # The limit is real. Only the reply that makes it this site's way to ask for memory is not.
    fake_command(monkeypatch, "qconf", r'$REAL "$@" | sed "/^h_vmem /s/ NO / YES /"')
    cluster = gridengine.start(cpus_per_task=2, processes=2, memory="2G")
    assert re.search(r"^#\$ -l h_vmem=", cluster.job_script, re.M)
    client = Client(cluster)
    cluster.wait()
    limits = client.run(lambda: __import__("resource").getrlimit(9)[0])
    assert all(2 * 2**30 < limit < 8 * 2**30 for limit in limits.values())
    filled = [client.submit(tasks.fill_memory, 400, workers=at, pure=False) for at in limits]
    assert client.gather(filled) == [400, 400]
    assert all(0.6 * 2**30 < worker["memory_limit"] < 2**30 for worker in workers(client))

    # This Grid Engine holds each process to the limit. Others add up the job's processes.
    rank = psutil.Process(client.submit(tasks.rank_pid).result())
    keeper = next(process for process in rank.parents() if "launch" in process.cmdline())
    sizes = [process.memory_info() for process in (keeper, *keeper.children(recursive=True))]
    assert sum(size.vms - size.rss for size in sizes) + 2 * 2**30 < min(limits.values())


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"queue": "al.q"}, r"no queue 'al.q'; did you mean all.q\?"),
        ({"queue": ["all.q", "long.q"]}, "no queue 'long.q'"),
        ({"nworkers": 4}, r"gives 4 nodes with 1 slot each.* on 3 nodes of up to 48 slots"),
        ({"cpus_per_task": 49}, "gives 1 node with 49 slots each"),
        ({"memory": "900T"}, r"(?s)never start.*memory=900T.*offers only hl:mem_total"),
        ({"gpus": 1}, "gpus=1 cannot be asked of this Grid Engine: it counts none of"),
        ({"gridengine_extra": "-l colour=red"}, 'unknown resource "colour"'),
        ({"gridengine_extra": "-pe mip"}, "no parallel environment 'mip'"),
        ({"gridengine_extra": "-pe mpi 500"}, "only offers [0-9]+ slots"),
        ({"gridengine_extra": "-t 1-4"}, "with nworkers"),
        ({"after": "job_7"}, "not a Grid Engine job id"),
    ],
)
def test_what_could_never_run_is_refused_and_leaves_nothing(gridengine, keywords, words):
    with pytest.raises(InvalidRequest, match=words):
        gridengine.start(**keywords)
    assert MPICluster.list(all=True) == []


def test_a_path_that_grid_engine_would_expand_is_refused(gridengine, monkeypatch):
    monkeypatch.setenv("PLACE", "a$HOME")
    with pytest.raises(InvalidRequest, match=r"would expand the \$HOME"):
        gridengine.start(workdir="$PLACE")


def test_slots_that_are_spread_otherwise_than_asked_fail_the_job_with_the_reason(gridengine):
    cluster = gridengine.start(nworkers=2, cpus_per_task=2, gridengine_extra="-pe mpi 4")
    with pytest.raises(ClusterFailed, match=r"granted slots as 2 on node., 1 on .* not 2 on each"):
        cluster.wait()
    ended(cluster)


def test_any_name_and_path_are_taken(gridengine):
    names = ["1st", "all", "é/x:y@z*", "-q", "n" * 600]
    clusters = [
        gridengine.start(name=name, workdir=f"a #b,c:d \"e' $%{k}", job_extra="exit 3")
        for k, name in enumerate(names)
    ]
    assert all("exit status 3" in ended(cluster).error for cluster in clusters)
    assert [cluster.name for cluster in clusters] == names


def test_the_submitters_variables_reach_the_job_but_no_other_user(gridengine, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret 'a'\n$b,c")
    cluster = gridengine.start(gridengine_extra="-h", job_extra='printf %s "$TOKEN" >seen; exit')
    assert "s3cret" not in output("qstat", "-j", cluster.job_id)
    output("qrls", cluster.job_id)
    ended(cluster)
    assert Path("seen").read_text() == os.environ["TOKEN"]
    assert not list(cluster.workdir.rglob("environment"))


@pytest.mark.alone
def test_a_job_waits_for_a_queue_that_is_disabled_and_says_why(gridengine, add):
    add.queue("closed.q", initial_state="disabled")
    cluster = gridengine.start(queue="closed.q", nworkers=2)
    until(lambda: "disabled" in repr(cluster))
    assert cluster.status == "Q"


def test_a_script_that_is_submitted_by_hand_makes_a_cluster(gridengine):
    Path("job.sh").write_text(gridengine.start(submit=False).job_script)
    job_id = gridengine.own(output("qsub", "-terse", "job.sh"))
    (cluster,) = until(MPICluster.list)
    assert Client(cluster).submit(abs, -1).result() == 1
    assert cluster.job_id == job_id
