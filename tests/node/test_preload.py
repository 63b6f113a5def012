import os
import sys
from pathlib import Path

import pytest
from distributed import Client
from support import python, until

from mpicluster import InvalidRequest, MPICluster
from mpicluster.base import preloads


def chosen_after(imports):
    code = f"{imports}\nfrom mpicluster.base import preloads; print(*preloads.default())"
    return python(code).stdout.split()


def test_the_default_is_the_safe_libraries_that_the_driver_has_imported():
    Path("pandas.py").write_text("")
    assert chosen_after("import pandas, tasks, mpi4py") == []
    Path("pandas.py").unlink()
    assert chosen_after("import xarray") == ["numpy", "pandas", "xarray", "dask.array"]
    source = b"import numpy as np\ndef f():\n    from dask import dataframe"
    assert {"numpy", "dask.dataframe"} <= preloads.named_in(source)


def test_the_safe_libraries_start_no_thread_and_no_mpi(monkeypatch):
    for library in ("OMP", "OPENBLAS"):  # as in a job
        monkeypatch.setenv(f"{library}_NUM_THREADS", "1")
    code = """
        import psutil, sys
        from mpicluster.engine import preloading
        preloading.load(preloading.preloads.SAFE)
        print(psutil.Process().num_threads(), "mpi4py.MPI" in sys.modules, "xarray" in sys.modules)
        """
    assert python(code).stdout.split() == ["1", "False", "True"]


def test_a_module_is_imported_for_all_workers_and_one_that_fails_is_a_notice(local):
    Path("mine.py").write_text("import os; IMPORTED_BY = os.getpid()")
    Path("fatal.py").write_text("import os; os.abort()")
    names = ["missing", "fatal", "mine", "dask.bag"]
    cluster = local.start(cpus_per_task=2, processes=2, preload=names)
    client = Client(cluster)
    cluster.wait()
    importers = client.run(lambda: (sys.modules["mine"].IMPORTED_BY, "dask.bag" in sys.modules))
    assert set(importers.values()) == {(client.submit(os.getppid).result(), True)}
    assert not client.run_on_scheduler(lambda: "mine" in sys.modules)
    notices = sorted(until(lambda: cluster.info().notices))
    assert [notice.split()[1] for notice in notices] == ["fatal", "missing"]


def test_a_script_gets_its_libraries_unless_that_is_turned_off(local):
    Path("s.py").write_text(
        "import dask.bag, distributed, sys\n"
        "print(distributed.Client().submit(lambda: 'dask.bag' in sys.modules).result())"
    )
    run = "from mpicluster.cli import main; main(['run', '--cpus-per-task=1', 's.py', {}])"
    assert [python(run.format(f)).stdout for f in ("", "'--preload='")] == ["True\n", "False\n"]


def test_a_name_that_is_no_module_is_refused():
    with pytest.raises(InvalidRequest, match=r"preload: takes the names of modules, and 'a/b\.py'"):
        MPICluster.local(preload="numpy, a/b.py", submit=False)


def test_a_module_that_keeps_a_file_or_a_thread_is_imported_by_each_worker(local):
    Path("reads.py").write_text("import os; FILE, BY = open(__file__), os.getpid()")
    Path("pooled.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "POOL = ThreadPoolExecutor(1); POOL.submit(int).result()"
    )
    cluster = local.start(preload=["reads", "pooled"])
    client = Client(cluster)
    assert client.submit(lambda: os.getpid() == sys.modules["reads"].BY).result()
    assert client.submit(lambda: sys.modules["pooled"].POOL.submit(abs, -1).result()).result() == 1
    assert "".join(until(lambda: cluster.info().notices)).count("each of them imports it") == 2


@pytest.mark.parametrize(("word", "names"), [("false", []), ("no", []), ("true", None)])
def test_a_yes_or_no_in_a_spec_is_not_a_modules_name(word, names):
    Path("my.yaml").write_text(f"preload: {word}")
    assert MPICluster.from_spec("my.yaml", submit=False)._record.context.preload == names
