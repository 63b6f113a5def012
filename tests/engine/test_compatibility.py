import subprocess
import sys
from pathlib import Path

import distributed
import pytest

from mpicluster import ClusterError, ClusterFailed
from mpicluster.engine import compatibility, needed_names


def test_a_job_names_the_version_of_dask_that_it_cannot_use(local, folder):
    Path("sitecustomize.py").write_text(
        "import sys\nif 'rank' in sys.orig_argv:\n"
        "    import distributed\n    del distributed.Scheduler._reschedule"
    )
    with pytest.raises(ClusterFailed, match=r"cannot use distributed 20\S+ .*_reschedule"):
        local.start(env={"PYTHONPATH": folder}).wait()


def run_python(*lines):
    command = [sys.executable, "-c", "\n".join(lines)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_driver_names_the_version_of_dask_that_it_cannot_use():
    done = run_python(
        "import distributed",
        "del distributed.as_completed._get_and_raise",
        "from mpicluster.engine import setup",
        "setup.in_driver()",
    )
    assert f"cannot use distributed {distributed.__version__} (" in done.stderr
    assert "as_completed has no _get_and_raise" in done.stderr


def test_the_drivers_check_imports_nothing():
    done = run_python(
        "import sys, distributed",
        "from mpicluster.engine import compatibility, needed_names",
        "before = set(sys.modules)",
        "compatibility.require(needed_names.FOR_HANDLES)",
        "compatibility.require(needed_names.FOR_CLIENTS)",
        "print(set(sys.modules) - before)",
    )
    assert done.stdout == "set()\n", done.stderr


def test_the_installed_dask_fits():
    for table in (needed_names.FOR_HANDLES, *needed_names.FOR_JOBS, needed_names.FOR_INFO_PAGES):
        compatibility.require(table)


def require_with(monkeypatch, definition, entry, module="distributed.scheduler"):
    scope = {"__name__": module}
    exec(f"{definition}: pass", scope)
    monkeypatch.setattr(distributed.Scheduler, "place", scope["place"], raising=False)
    compatibility.require({"distributed:Scheduler": [entry]})


@pytest.mark.parametrize(
    ("definition", "entry"),
    [
        ("def place(self, task)", "place(ts)"),
        ("def place(self, ws, ts)", "place(ts, ws)"),
        ("def place(self, *, ts)", "place(ts)"),
        ("def place(self, ts, force=False)", "place(ts)"),
        ("def place(self, ts, force)", "place(ts, ...)"),
        ("def place(self, **kwargs)", "place(*, ts, ...)"),
        ("async def place(self, ts)", "place(ts)"),
        ("def place(self, ts)", "async place(ts)"),
    ],
)
def test_a_changed_signature_is_refused_by_name(monkeypatch, definition, entry):
    with pytest.raises(ClusterError, match=r"distributed 20\S+ .*Scheduler has (async )?place\("):
        require_with(monkeypatch, definition, entry)


def test_a_method_that_is_only_called_may_gain_an_option(monkeypatch):
    require_with(monkeypatch, "def place(self, ts, force=False)", "place(ts, ...)")


def test_dask_is_not_refused_for_another_librarys_patch(monkeypatch):
    require_with(monkeypatch, "def place(*args, **kwargs)", "place(ts)", module="a_profiler")


def test_state_that_no_constructor_sets_is_refused_by_name():
    with pytest.raises(ClusterError, match=r"distributed\.Scheduler has no _gone"):
        compatibility.require({"distributed:Scheduler": ["_active_graph_updates", "_gone"]})
