"""The command that starts a task's ranks on given nodes, for each batch system and MPI.

On Slurm it is `srun --overlap`. The other systems count the cluster's own ranks against the job, so
there the MPI's mpiexec is used, and our workers start its helpers on the other nodes.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ..batch import LOCAL, Job, Launcher, Mpi, launchers, mpi_library
from ..errors import ClusterError

#: Runs the launcher for as long as our end of its standard input is open, so it outlives no worker.
_LIFELINE = """
exec 3<&0; "$@" </dev/null 3<&- & launcher=$!
trap '' INT TERM
(read _ <&3; kill $launcher; sleep 1; kill -KILL $launcher) >/dev/null 2>&1 & watcher=$!
exec 2>/dev/null; wait $launcher; status=$?; kill -KILL $watcher; wait; exit $status
"""
#: Runs one rank. A launcher's own status does not tell which rank failed first, or how.
_RANK = """
rank=${PMIX_RANK:-${PMI_RANK:-${OMPI_COMM_WORLD_RANK:-${PALS_RANKID:-$SLURM_PROCID}}}}
case $rank in %s esac
. "$folder/rank-$rank" && echo $$ >>"$folder/pids" || exit
trap : INT TERM USR1 USR2 XCPU
(exec "$@") && exit; status=$?
echo $rank $status >>"$folder/failed"
echo "mpicluster: rank $rank ended with status $status" >&2; exit $status
"""
#: Stands in for ssh: leaves the command where the worker finds it, and waits until it has been run.
AGENT = "agent"
_AGENT = """
mkfifo "$0.$$.done" && exec 3<>"$0.$$.done" || exit
printf %s "$*" >"$0.$$" && mv "$0.$$" "$0-$$" || exit
while [ -e "$0" ] && ! read -t 2 _ <&3; do :; done
"""
_SHELL = ["/bin/bash", "--posix", "-c"]  # which reads no BASH_ENV
_OF_SLURM_STEP = re.compile(
    r"(SLURM|SRUN)_(N(TASKS|PROCS|NODES).*|CPUS?_.*TASK|CPU_BIND.*|TRES_PER_TASK|MEM_PER_.*|DIST.*)"
)
_OF_DETECTION = ("MPI4PY_LIBMPI", "PATH", "LD_LIBRARY_PATH")
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")


class Site(NamedTuple):
    """Where a worker runs. The defaults are those of a machine outside any cluster."""

    system: str = LOCAL
    #: Of the node.
    cores: int = os.cpu_count() or 1
    gpus: int = 0
    #: The one that mpi4py loads, if that is known.
    mpi: Mpi | None = None
    #: Where large output is kept.
    job_folder: Path | None = None
    #: For the worlds' folders: private, on this node, and with a path short enough for sockets.
    folder: str | None = None
    uses_srun: bool = False
    #: The variables that give a rank the GPUs at some places among this node's.
    gpu_variables: Callable[[Sequence[int]], Mapping[str, str]] | None = None
    #: How many processes of the job the kernel has killed for memory on this node.
    memory_kills: Callable[[], int] = int

    @property
    def is_remote(self) -> bool:
        return self.system != LOCAL

    def host(self) -> str:
        name = self.uses_srun and os.environ.get("SLURMD_NODENAME")
        return name or os.uname().nodename


def on_own_node(cores: int) -> dict[str, str]:
    """Make a plain mpirun forget the batch system, whose slots the cluster's own ranks hold."""
    return {
        "OMPI_MCA_ras": "^slurm,gridengine,tm,lsf",
        "OMPI_MCA_plm": "^slurm,tm,lsf",
        "OMPI_MCA_schizo": "^flux",
        "OMPI_MCA_pmix": "^flux",
        "OMPI_MCA_pmix_flux_priority": "0",
        "OMPI_MCA_orte_set_default_slots": str(cores),
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",  # or all would take the node's first cores
        "PRTE_MCA_ras": "^slurm,gridengine,pbs,lsf",
        "PRTE_MCA_plm": "^slurm,tm,lsf",
        "PRTE_MCA_prte_set_default_slots": str(cores),
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "HYDRA_RMK": "user",
        "HYDRA_LAUNCHER": "fork",
        "SLURM_OVERLAP": "1",
    }


def thread_variables(threads: int) -> dict[str, str]:
    return dict.fromkeys(_THREADS, str(threads))


def library_of(site: Site, argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> Mpi:
    """The MPI that a program in the command is linked to, or else the one that mpi4py loads."""
    deciding = tuple((name, env[name]) for name in _OF_DETECTION if name in env)
    for word in argv:
        path = executable(word, cwd, env)
        if found := path and _linked(path, os.stat(path).st_mtime, deciding):
            return found
    is_usual = all(os.environ.get(name) == value for name, value in deciding)
    return site.mpi if site.mpi and is_usual else _of_mpi4py(deciding)


def executable(word: str, cwd: str, env: Mapping[str, str]) -> str | None:
    return shutil.which(os.path.join(cwd, word) if "/" in word else word, path=env.get("PATH"))


def _output(
    command: list[str], env: tuple[tuple[str, str], ...]
) -> "subprocess.CompletedProcess[str]":
    whole = os.environ | dict(env)
    return subprocess.run(command, env=whole, capture_output=True, errors="replace", timeout=600)


@cache
def _linked(path: str, _changed: float, env: tuple[tuple[str, str], ...]) -> Mpi | None:
    listing = _output(["ldd", path], env).stdout if sys.platform == "linux" else ""
    if not (match := re.search(r"=> (/.*/libmpi(?:ch|_\w+)?\.so[.0-9]*) ", listing)):
        return None
    library = Path(match[1]).resolve()
    is_intel = re.search(r"/(intel|oneapi)/(.*/)?i?mpi/", str(library))
    vendor = "Open MPI" if "libopen-pal" in listing else "Intel MPI" if is_intel else "MPICH"
    return mpi_library.describe(vendor, "", library)


@cache
def _of_mpi4py(env: tuple[tuple[str, str], ...]) -> Mpi:
    """In another process, since this one may want to start MPI in its own way."""
    done = _output([sys.executable, "-m", mpi_library.__name__], env)
    if not (mpi := mpi_library.detected_in(done.stdout)):
        raise ClusterError(f"The MPI library could not be found out: {done.stderr[-500:]}")
    return mpi


def command(
    site: Site,
    mpi: Mpi,
    argv: Sequence[str],
    hosts: Sequence[str],
    folders: Mapping[str, Sequence[int]],
    env: Mapping[str, str],
) -> Launcher:
    """`hosts` are by rank. `folders` have the ranks' files, and the first is on this node."""
    folder = Path(next(iter(folders)))
    table = " ".join(
        f"{'|'.join(map(str, ranks))}) folder={shlex.quote(place)};;"
        for place, ranks in folders.items()
        if ranks
    )
    (hostfile := folder / "hosts").write_text("".join(f"{host}\n" for host in hosts))
    env, own_node = mpi_library.environment(mpi) | dict(env), on_own_node(len(hosts))
    if site.uses_srun and (plugin := _slurm_plugin(mpi, site.mpi)):
        words = [
            "srun",
            "--overlap",
            f"--mpi={plugin}",
            f"--ntasks={len(hosts)}",
            "--distribution=arbitrary",
        ]
        words += ["--mem=0", "--cpu-bind=none", "--kill-on-bad-exit=1", "--wait=0"]
        env = {k: v for k, v in env.items() if not (k in own_node or _OF_SLURM_STEP.fullmatch(k))}
        env["SLURM_HOSTFILE"] = str(hostfile)
    else:
        mpiexec = _mpiexec(site, mpi, hosts, hostfile)
        words, env = list(mpiexec.command), own_node | env | dict(mpiexec.env)
    return Launcher([*words, *_SHELL, _RANK % table, "rank", *argv], env)


def with_lifeline(argv: Sequence[str]) -> list[str]:
    return [*_SHELL, _LIFELINE, "launcher", *argv]


def is_lifeline(argv: Sequence[str]) -> bool:
    return _LIFELINE in argv


@cache
def _slurm_plugin(mpi: Mpi, clusters: Mpi | None) -> str | None:
    """What started the cluster's own ranks is right only for the same MPI."""
    is_same = clusters is not None and mpi.mpiexec == clusters.mpiexec
    return launchers.slurm_plugin(mpi, heed_site=is_same) if shutil.which("srun") else None


def _mpiexec(site: Site, mpi: Mpi, hosts: Sequence[str], hostfile: Path) -> Launcher:
    on_one_machine = launchers.local(Job("", None, "", nodes=len(hosts)), mpi)
    if not site.is_remote:
        return on_one_machine
    words = [on_one_machine.command[0], "-n", str(len(hosts))]
    if "/pals/" in os.path.realpath(words[0]):  # HPE Cray's, which reaches the nodes by itself
        return Launcher([*words, "--hostfile", str(hostfile), "--cpu-bind", "none"])
    agent = hostfile.with_name(AGENT)
    agent.write_text(_AGENT)
    if mpi.is_open_mpi:
        words += ["--hostfile", str(hostfile), "--map-by", "seq", "--bind-to", "none"]
        settings = {"agent": f"/bin/bash {agent}", "no_tree_spawn": "1", "disable_qrsh": "1"}
        env = {f"OMPI_MCA_plm_rsh_{name}": value for name, value in settings.items()}
        env |= {f"PRTE_MCA_plm_ssh_{name}": value for name, value in settings.items()}
        return Launcher(words, env | {"OMPI_MCA_orte_leave_session_attached": "1"})
    option = "-bootstrap" if mpi.vendor == "Intel MPI" else "-launcher"
    runs = ",".join(f"{host}:{len(list(run))}" for host, run in groupby(hosts))
    words += [option, "rsh", f"{option}-exec", "/bin/bash", "-hosts", runs, "-genvnone"]
    extra = dict.fromkeys(
        ("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"), str(agent)
    )
    return Launcher(words, extra | {"I_MPI_PIN": "0"})
