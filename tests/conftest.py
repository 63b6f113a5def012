import fcntl
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import dask.config
import pytest
import systems
from hypothesis import HealthCheck, settings
from memory_system import Clock, MemorySystem
from support import BASE, PATIENCE

import mpicluster
from mpicluster import MPICluster, batch
from mpicluster.base import preloads
from mpicluster.driver import watcher
from mpicluster.engine import clients
from mpicluster.jobs import poller

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell's `&` leaves Ctrl-C ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

#: What must not be skipped: batch systems, "site" for the test site, "chromium" and git's
#: "history".
REQUIRED = os.environ.get("MPICLUSTER_TEST_REQUIRE", "").split(",")
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1200,800",
]
SMALL = {"cpus_per_task": 1, "memory": "1G", "walltime": "10m"}


def pytest_collection_modifyitems(items):
    # Those that need the site alone come last, when they hold up the fewest.
    items.sort(key=lambda item: ("alone" in item.keywords) - ("long" in item.keywords))


@pytest.fixture(scope="session")
def need():
    def check(name, is_there):
        if not is_there:
            (pytest.fail if name in REQUIRED else pytest.skip)(f"{name} is not available here")

    return check


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """Each test has its own working directory and list of clusters, and leaves no job."""
    BASE.mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(dir=BASE)).resolve()
    shutil.copy(Path(__file__).with_name("tasks.py"), path)
    monkeypatch.chdir(path)
    monkeypatch.setenv("MPICLUSTER_HOME", str(path / "home"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    poller._pollers.clear()
    monkeypatch.setattr(preloads, "default", lambda _: [])  # this process has imported them all
    yield path
    try:
        _end_clusters()
    finally:
        _end_watchers()
        shutil.rmtree(path, ignore_errors=True)


def _end_clusters():
    clusters = MPICluster.list(all=True)
    for cluster in clusters[:5]:
        print(f"--- {cluster!r}\n{cluster.logs()[-20_000:]}")  # shown if the test failed
    clients.close(clients._all())
    for cluster in clusters:  # or a later test's compute() would raise this one's end
        clients.dismiss_ended(cluster._record)
    mpicluster.stop(all=True)


def _end_watchers():
    """Or one would ask the next test's fake commands, and warn in its output."""
    for each in list(watcher._watchers):
        each.stop()
        with each._lock:
            pass


@pytest.fixture
def hidden_folder():
    """One that the test site's nodes cannot see."""
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        yield path
        _end_watchers()  # which may still be storing a job's verdict there


@cache
def _is_available(name):
    return systems.get(name).is_available()


class System:
    """One batch system: `start` makes a small cluster, and the rest is its module in systems/."""

    def __init__(self, name):
        self.name, self._module = name, systems.get(name)
        self.keywords = SMALL | getattr(self._module, "KEYWORDS", {})
        self._plain_jobs = []

    def __getattr__(self, name):
        return getattr(self._module, name)

    def start(self, **keywords):
        return getattr(MPICluster, self.name)(**self.keywords | keywords)

    def call(self, **keywords):
        """`start`, as source text for another process."""
        return f"__import__('mpicluster').MPICluster.{self.name}(**{self.keywords | keywords!r})"

    def own(self, job_id):
        """Cancel this job after the test."""
        self._plain_jobs.append(job_id)
        return job_id

    def submit_plain(self, script, after=None):
        return self.own(self._module.submit_plain(script, after))

    def clear_up(self):
        for job_id in reversed(self._plain_jobs):
            if self.has_job(job_id):
                self.cancel(job_id)


def _take_turn(stack, name, is_alone):
    """Shared, or alone. The turnstile keeps a stream of sharers from starving one who waits."""
    place = BASE / f"{name}-{os.environ.get('SLURM_SITE_INSIDE', '')}"
    turn = stack.enter_context(open(f"{place}.turn", "w"))  # noqa: SIM115
    with open(f"{place}.turnstile", "w") as turnstile:
        fcntl.flock(turnstile, fcntl.LOCK_EX)
        fcntl.flock(turn, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)


def _use(name, request):
    monkeypatch = request.getfixturevalue("monkeypatch")
    for variable, value in getattr(systems.get(name), "environment", dict)().items():
        monkeypatch.setenv(variable, value)
    request.getfixturevalue("need")(name, _is_available(name))
    with ExitStack() as stack:
        # The site's batch systems share its nodes, whose links some tests cut.
        _take_turn(stack, "local" if name == "local" else "site", "alone" in request.keywords)
        system = System(name)
        yield system
        system.clear_up()
        mpicluster.stop(all=True)


@pytest.fixture(params=systems.NAMES)
def system(request, folder):
    """Each batch system that this host has, and `local`. To choose some, parametrize indirectly."""
    yield from _use(request.param, request)


@pytest.fixture
def local(request, folder):
    yield from _use("local", request)


@pytest.fixture
def slurm(request, folder, need):
    """The test site's Slurm: these tests know its queues, and some take its nodes down."""
    need("site", "SLURM_SITE_INSIDE" in os.environ)
    yield from _use("slurm", request)


@pytest.fixture
def browser(need, monkeypatch):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    need("chromium", chromium and driver)
    from selenium import webdriver

    monkeypatch.setenv("SE_OFFLINE", "true")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in CHROMIUM_FLAGS + ["--no-sandbox"] * (os.getuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options=options, service=webdriver.ChromeService(driver)) as chrome:
        chrome.set_script_timeout(PATIENCE)
        yield chrome


@pytest.fixture
def no_site(folder, monkeypatch):
    """The same results on a laptop and on a login host: no batch commands, and no defaults."""
    monkeypatch.setenv("PATH", str(folder / "no commands"))
    monkeypatch.setattr(dask.config, "paths", [str(folder / "dask")])
    with dask.config.set(mpicluster={}):
        yield


@pytest.fixture
def in_memory(folder, no_site, monkeypatch):
    """Slurm's place is taken by a system in memory, and our modules' time by its clock."""
    system, real = MemorySystem(Clock()), batch.get
    monkeypatch.setattr(batch, "get", lambda name: system if name == "slurm" else real(name))
    for name, module in list(sys.modules.items()):
        if name.startswith("mpicluster.") and getattr(module, "time", None) is time:
            monkeypatch.setattr(module, "time", system.clock)
    monkeypatch.setattr("mpicluster.driver.watcher.Watcher", lambda *_: None)  # it has threads
    system.cluster = lambda **keywords: MPICluster.slurm(**SMALL | keywords)
    yield system
    shutil.rmtree(folder / "home", ignore_errors=True)
