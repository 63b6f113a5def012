"""`--ssh` and `connect`, through a real sshd. Each test shares one cluster among several checks,
as its start takes most of the time."""

import json
import signal
import sys

from support import PATIENCE, ended, onlooker, until

SMALL = ["--system=slurm", "--cpus-per-task=1", "--memory=1G", "--walltime=10m"]
AWKWARD = ["two words", "$HOME `id` $(id)", 'it\'s "so"', "*", "", "a\nb", "!x;", "é"]
FETCH = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).status)"


def said(process):
    """Its next line."""
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.strip()


def go_on(process):
    print(file=process.stdin, flush=True)


def test_a_script_runs_with_its_modules_and_its_report_comes_home(laptop):
    laptop.write("small.yaml", "{system: slurm, cpus_per_task: 1, memory: 1G, walltime: 10m}")
    laptop.write("model/__init__.py", "from .core import host")
    laptop.write("model/core.py", "import os\ndef host(): return os.uname().nodename")
    laptop.write("unused.py", "")
    script = """
        import json, sys, model
        from distributed import Client
        print(json.dumps([Client().submit(model.host).result(), sys.argv[1:]]))
        sys.exit(127)
    """
    laptop.write("main.py", script)

    done = laptop.cli("behind", "run", "small.yaml", "main.py", "--", *AWKWARD, status=127)
    node, arguments = json.loads(done.stdout)
    assert (node[:4], arguments) == ("node", AWKWARD)
    assert "not found" not in done.stderr
    assert (laptop.logins(), laptop.logins("gateway")) == (1, 1)
    assert not (laptop.copy / "unused.py").exists()

    assert json.loads(laptop.cli("centre", "status", "--json").stdout)["name"] == "main"
    laptop.cli("centre", "report", "--html", "my report.html")
    assert (laptop.project / "my report.html").read_text().rstrip().endswith("</html>")
    assert laptop.logins() == 3


def test_ctrl_c_reaches_the_command_and_so_ends_its_cluster(laptop):
    laptop.write("main.py", "import time\nprint('begun', flush=True)\ntime.sleep(600)")
    run = laptop.start_cli("centre", "run", *SMALL, "main.py")
    assert said(run) == "begun"
    run.send_signal(signal.SIGINT)
    assert run.wait(PATIENCE) == 130
    ended(onlooker())


def test_a_client_keeps_its_futures_through_cuts_and_learns_of_the_end(laptop):
    laptop.cli("centre", "start", *SMALL, "--name=far")
    code = """
        import os, sys, time, mpicluster
        client = mpicluster.connect("behind")
        held = client.submit(os.urandom, 8)
        before = held.result()
        print(client.submit(lambda: os.uname().nodename).result(), "mpi4py.MPI" in sys.modules)
        for _ in range(2):
            input()
            while client.status == "running":
                time.sleep(0.01)
            during = client.submit(len, held, pure=False)
            print("submitted")
            print(held.result() == before, during.result())
        try:
            client.submit(time.sleep, 600).result()
        except mpicluster.ClusterFailed as error:
            print(error)
        input()
    """
    python = laptop.start_python(code)
    node, has_mpi = said(python).split()
    assert (node[:4], has_mpi) == ("node", "False")
    assert {address.split(":")[0] for address in laptop.listeners()} == {"127.0.0.1"}
    assert "unreachable" in laptop.run("ip", "route", "get", "10.77.0.1", status=2).stderr
    assert laptop.files_with_keys() == []
    assert laptop.logins() == 2

    go_on(python)
    laptop.cut()
    assert (said(python), said(python)) == ("submitted", "True 8")

    go_on(python)
    laptop.set_network("down")
    assert said(python) == "submitted"
    laptop.set_network("up")
    assert said(python) == "True 8"

    onlooker().close()
    assert "The cluster has ended" in said(python)
    until(lambda: not laptop.listeners())


def test_a_killed_clients_futures_are_recovered(laptop, slurm):
    slurm.start()
    code = """
        import mpicluster
        client = mpicluster.connect("centre")
        kept = client.submit(abs, -7, key="kept")
        print(kept.result())
        input()
    """
    python = laptop.start_python(code)
    assert said(python) == "7"
    python.kill()
    code = """
        import time, mpicluster
        client = mpicluster.connect("centre")
        while not (futures := client.recover()):
            time.sleep(0.1)
        print(client.gather(futures))
    """
    assert said(laptop.start_python(code)) == "{'kept': 7}"


def test_a_module_that_is_edited_between_two_connections_runs_as_it_is_now(laptop):
    laptop.write("model.py", "def step(): return 1")
    laptop.write("main.py", "import model")
    laptop.cli("centre", "run", "--dry-run", *SMALL, "main.py")
    laptop.cli("centre", "start", *SMALL)
    code = """
        import os, model, mpicluster
        with mpicluster.connect("centre") as client:
            print(client.submit(model.step).result(), client.submit(os.getpid).result())
            input()
    """

    def connect():
        python = laptop.start_python(code)
        step, worker = said(python).split()
        return python, step, worker

    def use():
        python, step, worker = connect()
        assert "before your edit" not in python.communicate("\n", PATIENCE)[1]
        return step, worker

    assert use()[0] == "1"
    laptop.write("model.py", "def step(): return 20")
    step, worker = use()
    assert step == "20"

    _, step, same_worker = connect()
    assert (step, same_worker) == ("20", worker)
    laptop.write("model.py", "def step(): return 300")
    second, step, same_worker = connect()
    assert (step, same_worker) == ("20", worker)
    assert "model.py from before your edit" in second.communicate("\n", PATIENCE)[1]


def test_another_python_is_refused_and_leaves_no_tunnel(laptop, slurm):
    slurm.start()
    code = """
        import platform, mpicluster
        platform.python_version = lambda: "3.0.1"
        try:
            mpicluster.connect("centre")
        except mpicluster.ClusterError as error:
            print(repr(error))
        input()
    """
    python = laptop.start_python(code)
    assert f"uv venv --python 3.{sys.version_info.minor} " in said(python)
    assert laptop.listeners() == []


def test_tunnels_use_a_shared_connection_and_leave_nothing_on_it(laptop, slurm):
    cluster = slurm.start()
    laptop.start("ssh", "-N", "shared")
    until(lambda: laptop.start("ssh", "-O", "check", "shared").wait() == 0)
    dashboard = laptop.start_cli("shared", "dashboard")
    code = """
        import mpicluster
        with mpicluster.connect("shared") as client:
            held = client.submit(sum, [1, 2])
            print(held.result(), client.dashboard_link)
            input()
        print("closed")
        input()
    """
    python = laptop.start_python(code)
    result, link = said(python).split()
    assert result == "3"
    for each in (link, said(dashboard)):
        assert laptop.run(sys.executable, "-c", FETCH, each).stdout == "200\n"

    go_on(python)
    assert said(python) == "closed"
    assert len(laptop.listeners()) == 1
    cluster.close()
    assert dashboard.wait(PATIENCE) == 0
    assert (laptop.listeners(), laptop.logins()) == ([], 1)
