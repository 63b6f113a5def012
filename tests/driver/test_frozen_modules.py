"""`run --detach` freezes the user's own modules with the script."""

import os
import shutil
import time
from pathlib import Path

from support import cli, ended, python

from mpicluster import MPICluster
from mpicluster.manage import detaching

FLAGS = ["--cpus-per-task=1", "--memory=2G", "--walltime=10m"]
MODEL = """
from pathlib import Path

def version():
    from parts import late
    return late.VERSION + Path(__file__).with_name("data").read_text()

def member():
    with open("calls", "a") as calls:
        calls.write("x")
    return version()
"""
SCRIPT = """
import mpicluster, model
from distributed import Client
from mpicluster import mpi

calls = [model.version, mpicluster.task(model.version), mpi.function(model.version, ranks=1)]
calls.append(mpicluster.checkpoint(model.member, "results"))
client = Client()
results = [model.version(), *(client.submit(call).result() for call in calls)]
print(*results, file=open("out", "w"))
"""


def write_project(version):
    Path("parts").mkdir(exist_ok=True)
    Path("parts/__init__.py").write_text("")
    Path("parts/late.py").write_text(f"VERSION = {version!r}")
    Path("model.py").write_text(MODEL)
    Path("data").write_text("!")
    Path("main.py").write_text(SCRIPT)


def frozen_now():
    """Return code that makes a process import the modules as they are now."""
    Path("modules.json").write_text(detaching.copy_of(["main.py"])["modules.json"])
    return "from mpicluster.base import frozen_modules; frozen_modules.use('modules.json')\n"


def test_an_edit_reaches_no_process_of_a_queued_job_and_its_results_are_reused(local):
    write_project("old")
    before = local.submit_plain(f"until [ -e {Path.cwd()}/go ]; do sleep 0.1; done")
    cli("run", "--detach", f"--after={before}", *FLAGS, "main.py")
    Path("model.py").write_text("raise SystemExit('edited')")
    shutil.rmtree("parts")
    Path("go").touch()
    (cluster,) = MPICluster.list()
    ended(cluster)
    assert Path("out").read_text().split() == ["old!", "old!", "old!", "['old!']", "old!"]

    cli("clean")
    assert not cluster.workdir.exists()
    call = "import mpicluster, model; print(mpicluster.checkpoint(model.member, 'results')())"
    write_project("old")
    assert (python(call).stdout, Path("calls").read_text()) == ("old!\n", "x")
    write_project("newer")
    assert python(call).stdout == "newer!\n"


def test_a_result_of_frozen_code_that_cannot_be_followed_is_not_taken_for_the_edited_codes():
    write_project("old")
    Path("model.py").write_text("from parts import late\ndef member(): return eval('late.VERSION')")
    freeze = frozen_now()
    Path("parts/late.py").write_text("VERSION = 'newer'")
    call = "import mpicluster, model; print(mpicluster.checkpoint(model.member, 'results')())"
    assert [python(code).stdout for code in (freeze + call, call)] == ["old\n", "newer\n"]


def test_a_traceback_shows_the_line_that_ran():
    write_project("old")
    Path("model.py").write_text("def f():\n    return 1 / 0")
    freeze = frozen_now()
    Path("model.py").write_text("# edited\n# since")
    code = "import model, traceback\ntry: model.f()\nexcept Exception: traceback.print_exc()"
    assert "return 1 / 0" in python(freeze + code).stderr


def test_a_folder_that_the_script_puts_first_wins_and_its_edits_are_told():
    write_project("old")
    freeze = frozen_now()
    Path("other").mkdir()
    Path("other/model.py").write_text("print('other')")
    os.utime("other/model.py", (time.time() + 1,) * 2)
    done = python(freeze + "import sys; sys.path.insert(0, 'other'); import model")
    assert (done.stdout, "has changed since the submission" in done.stderr) == ("other\n", True)
