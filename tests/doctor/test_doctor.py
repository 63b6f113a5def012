"""`mpicluster doctor`, with real jobs."""

import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import PATIENCE, cli, fake_command, until

from mpicluster import MPICluster

CHECKS = ["job", "workdir", "script", "python", "mpi", "interfaces"]
CHECKS += ["client", "way back", "submitting", "accounting"]


class Report:
    def __init__(self, *arguments, status):
        done = cli("doctor", *arguments, status=status)
        print(done.stdout, done.stderr)
        self.progress = done.stderr
        rows = re.findall(r"^(ok|warning|FAILED|skipped) +(.{12})(.*(?:\n .*)*)", done.stdout, re.M)
        self._results = {topic.strip(): result for result, topic, _ in rows}
        self._texts = {topic.strip(): text for _, topic, text in rows}
        assert [topic for topic in self._results if topic != "request"] == CHECKS
        assert MPICluster.list(all=True) == []
        assert not list(Path.cwd().rglob("doctor-*"))

    def __getitem__(self, topic):
        return self._texts[topic]

    def those(self, result):
        return [topic for topic, own in self._results.items() if own == result]

    def jobs(self):
        return set(re.findall(r"job (\S+) is ", self.progress))


@contextmanager
def running_doctor(*arguments):
    """With its job's id."""
    command = [sys.executable, "-m", "mpicluster", "doctor", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"job (\S+) is ", process.stderr.readline())[1]
        finally:
            process.kill()


def test_a_healthy_site_passes_and_nothing_is_left(system):
    report = Report("--system", system.name, status=0)
    assert set(report.those("warning")) <= {"accounting"}
    assert "a world of 2 ranks" in report["mpi"]
    assert not any(map(system.has_job, report.jobs()))


def test_four_faults_do_not_hide_each_other(slurm, monkeypatch):
    """The fake sbatch refuses only on the nodes."""
    fake_command(
        monkeypatch,
        "sbatch",
        '[ "$HOSTNAME" = login ] && exec $REAL "$@"\necho \'Access/permission denied\' >&2; exit 1',
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as private:
        report = Report(
            *("--system", "slurm", "--workdir", f"{private}/new", "--memory", "1G,2G"),
            *("--launcher", "srun --mpi=none", "--interface", "ib9"),
            status=1,
        )
        assert not list(Path(private).iterdir())
    assert report.those("FAILED") == ["workdir", "mpi", "interfaces", "submitting"]
    assert report.those("skipped") == report.those("warning") == []
    assert re.search(rf"{private}/new is not seen from node\d, node\d", report["workdir"])
    assert "Leave out --launcher: the default works, `srun --mpi=pmi" in report["mpi"]
    assert "no interface 'ib9'" in report["interfaces"]
    assert "use eth0" in report["interfaces"]
    assert re.search(r'(?s)permission denied.*head="here"', report["submitting"])
    assert len(report.jobs()) == 2
    assert not any(map(slurm.has_job, report.jobs()))


def test_what_keeps_the_probe_from_running_is_reported_and_worked_around(slurm, monkeypatch):
    fake_command(monkeypatch, "sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    report = Report(
        *("--system", "slurm", "-p", "express", "--memory", "16G", "--nworkers", "3"),
        *("--job-extra", "echo module foo is unknown; exit 3", "--python", "/no/python"),
        status=1,
    )
    assert report.those("FAILED") == ["request", "script", "python"]
    assert report.those("warning") == ["job", "accounting"]
    assert "memory=16G is above the limit of queue express" in report["request"]
    assert re.search(r"(?s)on 1 node.*3 nodes were refused", report["job"])
    assert re.search(r"(?s)status 3.*module foo is unknown", report["script"])
    assert "/no/python: No such file" in report["python"]
    assert "mpi" in report.those("ok")


def test_a_queue_that_does_not_move_ends_in_a_timeout_with_its_reason(slurm):
    report = Report("--system=slurm", "-p", "closed", "--memory=2G", "--timeout=9", status=1)
    assert report.those("FAILED") == ["job"]
    assert "a smaller one was tried" in report["request"]
    assert re.search(r"(?s)gave up after 0:09: job \d+ is queued.*--timeout", report["job"])
    assert not any(map(slurm.has_job, report.jobs()))


def test_a_refusal_is_quoted(slurm):
    report = Report("--system=slurm", "-p", "comptue", status=1)
    assert "did you mean compute?" in report["job"]


def test_ctrl_c_cancels_the_job(slurm):
    with running_doctor("--system=slurm", "-p", "closed") as (process, job_id):
        assert slurm.has_job(job_id)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    assert not slurm.has_job(job_id)
    assert MPICluster.list(all=True) == []


def test_the_job_of_a_killed_doctor_can_be_stopped_and_cleaned(local):
    with running_doctor("--system=local", "--launcher=sh -c 'touch hangs; exec sleep 600'") as run:
        until(Path("hangs").exists)
    assert "Stopped mpicluster-doctor" in cli("stop", "mpicluster-doctor").stdout
    assert not local.has_job(run[1])
    cli("clean")
    assert not list(Path.cwd().rglob("doctor-*"))


def test_a_launcher_that_hangs_is_given_up(local):
    hangs = ["--launcher=sh -c 'exec sleep 600'", "--env=MPICLUSTER_STARTUP_TIMEOUT=3s"]
    report = Report("--system=local", "--nworkers=1", *hangs, status=1)
    assert "sleep 600'` had not finished after 0:03" in report["mpi"]
    assert "submitting" in report.those("ok")


def test_a_spec_is_tested_without_touching_its_workdir(local):
    Path("broken/distributed").mkdir(parents=True)
    Path("broken/distributed/__init__.py").write_text("import no_such_module")
    Path("run").mkdir()
    Path("run/cluster.json").write_text("the user's")
    Path("my.yaml").write_text(
        "system: local\nworkdir: run\nnworkers: 64\nlauncher: /no/mpiexec\n"
        "env: {PYTHONPATH: broken, MPI4PY_LIBMPI: /no/libmpi.so}"
    )
    report = Report("my.yaml", status=1)
    assert report.those("FAILED") == ["python", "mpi"]
    assert report.those("skipped") == []
    assert "on 2 nodes" in report["job"]
    assert "No module named 'no_such_module'" in report["python"]
    assert "mpi4py cannot load an MPI library" in report["mpi"]
    assert [path.read_text() for path in Path("run").iterdir()] == ["the user's"]


def test_a_wrong_value_is_refused_with_its_line_and_another_system_is_pointed_out(slurm):
    Path("my.yaml").write_text("name: x\nmemory: 16\n")
    done = cli("doctor", "my.yaml", status=1)
    assert "my.yaml:2: memory:" in done.stderr
    assert "testing local, but slurm answers here: test it with --system slurm" in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [("--timeout=soon", "'soon' is not a time"), ("--template={% if 1 %}x{% endif %}", "launch")],
)
def test_bad_input_submits_nothing(flag, complaint):
    done = cli("doctor", "--system=local", flag, status=None)
    assert done.returncode
    assert complaint in done.stderr
    assert not Path("home").exists()
