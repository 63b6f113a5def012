"""A job gets its driver's Dask configuration and modules, and nothing of them harms it."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import dask
import numpy
import pytest
from support import cli, python, until

from mpicluster import MPICluster
from mpicluster.base.notices import logger
from mpicluster.manage import context

DRIVER = """
    import sys
    sys.path.remove("")
    import json, os, dask, distributed, mpicluster
    sys.path.insert(0, "lib")
    import physics, wave
    dask.config.set({{
        "distributed.scheduler.allowed-failures": 9,
        "distributed.scheduler.bandwidth": 5,
        "distributed.nanny.environ.MKL_NUM_THREADS": 3,
        "distributed.comm.tls.ca-file": "another cluster's",
        "mine": {{"secret": "hunter2", "env": "driver", "job_extra": "driver"}},
    }})

    def look():
        keys = "mine", "distributed.scheduler.bandwidth", "array.chunk-size"
        threads = [os.environ[name + "_NUM_THREADS"] for name in ("OMP", "MKL", "OPENBLAS")]
        return [*map(dask.config.get, keys), threads, "PYTHONSAFEPATH" in os.environ]

    with {call} as cluster, distributed.Client(cluster) as client:
        assert client.submit(physics.energy, 2).result() == client.submit(wave.speed).result() == 4
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.allowed_failures) == 9
        assert client.submit(look).result() == client.run_on_scheduler(look)
        assert "hunter2" not in cluster.job_script
        assert "Start worker at" in str(client.get_worker_logs())
        assert "Start worker at" not in cluster.logs()
        print(json.dumps(client.submit(look).result()))
"""


def lay_traps(folder):
    """A file for each name in the standard library, and for some other imports of ours."""
    for name in sys.stdlib_module_names - {"wave", "nt", "msvcrt", "winreg", "_winapi"} | {
        "mpi4py"
    }:
        Path(folder, f"{name}.py").write_text(f"open('ran-{name}', 'w')")


def test_the_drivers_context_reaches_a_job_to_which_the_site_exports_nothing(slurm, monkeypatch):
    Path("lib").mkdir()
    Path("lib/physics.py").write_text("def energy(mass): return 2 * mass")
    Path("lib/wave.py").write_text("def speed(): return 4")
    lay_traps(".")
    monkeypatch.setenv("DASK_ARRAY__CHUNK_SIZE", "7MiB")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    call = slurm.call(
        head="job",
        slurm_extra="--export=PATH,SLURM_CONF",
        env={"DASK_MINE__ENV": "env"},
        job_extra=[
            "export DASK_MINE__JOB_EXTRA=job_extra",
            "conda() { false; return 3; }; echo 'false; true' >quiet.sh; . ./quiet.sh",
            "[ -f absent ] && echo never",
            "conda activate geo",
        ],
    )
    done = python(DRIVER.format(call=call))
    mine = {"secret": "hunter2", "env": "env", "job_extra": "job_extra"}
    assert json.loads(done.stdout) == [mine, 5, "7MiB", ["2", "3", "1"], False]
    assert [path.name for path in Path().glob("ran-*")] == []
    (notice,) = [line for line in done.stderr.splitlines() if "job_extra" in line]
    assert "`conda activate geo` in job_extra failed with exit status 3; job " in notice


def test_a_setting_beats_the_variable_that_it_replaced_and_a_script_brings_its_modules(
    local, monkeypatch
):
    Path("code").mkdir()
    Path("code/physics.py").write_text("def energy(mass): return 2 * mass")
    Path("code/main.py").write_text(
        "import distributed, physics\n"
        "print(distributed.Client().submit(physics.energy, 2).result())"
    )
    Path("select.py").write_text("open('ran-select', 'w')")
    assert cli("run", "code/main.py", "--cpus-per-task=1").stdout == "4\n"

    monkeypatch.setenv("DASK_MINE", "exported")
    with dask.config.set(mine="set later"):
        cluster = local.start()
    assert cluster.get_client().submit(lambda: dask.config.get("mine")).result() == "set later"
    assert not Path("ran-select").exists()
    cluster.get_client().submit(print, "from a task").result()
    until(lambda: "from a task" in cluster.logs())


def test_a_file_with_a_standard_name_is_found_by_a_pickle_and_not_by_a_library(local):
    Path("wave.py").write_text("def speed(): return 4")
    done = python(
        f"""
        import wave
        from mpicluster.errors import did_you_mean  # which imports difflib when it is called
        with {local.call()} as cluster, cluster.get_client() as client:
            open("difflib.py", "w").close()
            print(client.submit(wave.speed).result())
            print(client.submit(did_you_mean, "slrum", ["slurm"]).result())
        """
    )
    assert done.stdout == "4\n; did you mean slurm?\n"


@pytest.mark.usefixtures("no_site")
def test_only_the_users_own_settings_are_carried_and_those_that_cannot_be_are_named(monkeypatch):
    import distributed  # noqa: F401, for its defaults

    said = []
    monkeypatch.setattr(logger, "warning", said.append)
    Path("dask").mkdir()
    Path("dask/site.yaml").write_text("distributed: {scheduler: {allowed-failures: 9}}")
    settings = {
        "distributed.scheduler.allowed-failures": 3,  # back to Dask's default
        "distributed.scheduler.idle-timeout": "1h",
        "scheduler": "threads",
        "mine": {"a": numpy.int8(1), "b": Path("/b"), "c": timedelta(minutes=1), "d": print},
    }
    with dask.config.set(settings):
        carried = context.capture().config
    assert carried["distributed"]["scheduler"] == {"allowed-failures": 3}
    assert carried["mine"] == {"a": 1, "b": "/b", "c": "60.0s"}
    assert "scheduler" not in carried
    assert len(said) == 2 and "idle_timeout" in said[0] and "mine.d" in said[1]


@pytest.mark.usefixtures("no_site")
def test_a_variable_that_dasks_configuration_unsets_stays_unset(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with dask.config.set({"distributed.nanny.pre-spawn-environ.OMP_NUM_THREADS": None}):
        assert "\nunset OMP_NUM_THREADS\n" in MPICluster.local(submit=False).job_script


@pytest.mark.usefixtures("no_site")
def test_the_threads_that_pbs_gives_the_drivers_own_job_are_no_wish_of_the_users(monkeypatch):
    for name in ("NCPUS", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "128")
    assert "THREADS=128" not in MPICluster.local(submit=False).job_script
