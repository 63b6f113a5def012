import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import PATIENCE, fake_command, until
from systems import lsf as commands

import mpicluster
from mpicluster import MPICluster

FAKE = Path(__file__).with_name("fake_lsf.py")


class FakeLsf:
    def __init__(self, state):
        self.state, self.running = state, []
        self.submit_plain = commands.submit_plain

    def start(self, **keywords):
        return MPICluster.lsf(**{"cpus_per_task": 1, "memory": "1G", "walltime": "10m"} | keywords)

    def job(self, job_id):
        return json.loads((self.state / f"{job_id}.json").read_text())

    def change(self, job_id, **fields):
        (self.state / f"{job_id}.json").write_text(json.dumps(self.job(job_id) | fields))

    def dispatch(self, job_id):
        self.running.append(subprocess.Popen([sys.executable, FAKE, "dispatch", job_id]))
        until(lambda: self.job(job_id)["stat"] != "PEND")

    def killed(self):
        path = self.state / "killed"
        return path.read_text().split() if path.exists() else []


@pytest.fixture
def lsf(folder, monkeypatch):
    (state := folder / "lsf").mkdir()
    monkeypatch.setenv("FAKE_LSF", str(state))
    monkeypatch.setenv("LSF_ENVDIR", str(state))
    (state / "lsf.conf").write_text("LSF_UNIT_FOR_LIMITS=MB\n")
    for name in ("bsub", "bjobs", "bkill", "bqueues", "bhosts", "bparams", "bhist"):
        fake_command(monkeypatch, name, f'exec "{sys.executable}" -S "{FAKE}" {name} "$@"')
    fake = FakeLsf(state)
    yield fake
    mpicluster.stop(all=True)
    for process in fake.running:
        process.wait(PATIENCE)
