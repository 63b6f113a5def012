"""The ways to start a task's ranks on given nodes, for each batch system and MPI.

`srun --overlap` makes them a step of a Slurm job. The MPI's own mpiexec needs nothing of the batch
system, as our workers start its helpers on the other nodes.
"""

import os
import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ..batch import Job, Launcher, Mpi, launchers, mpi_library
from ..batch.systems.slurm.slurm_replies import query
from ..errors import Unanswered
from .site import Site
from .wrapped_ranks import WRAPPER

#: Stands in for ssh: leaves the command where the worker finds it, and waits until it has been run.
#: A worker that is killed cannot say so, or remove the file.
AGENT = "agent"
_AGENT = """
trap '' TERM  # Open MPI unblocks it, and would take our end for the loss of a node
mkfifo "$0.$$.done" && exec 3<>"$0.$$.done" || exit
printf %s "$*" >"$0.$$" && mv "$0.$$" "$0-$$" || exit
while [ -e "$0" ] && kill -0 {worker} && ! read -t 2 _ <&3; do :; done
"""
#: They describe the job's request or the cluster's own step, and srun would obey them.
_OF_SLURM_STEP = re.compile(
    r"(SLURM|SRUN)_(N(TASKS|PROCS|NODES).*|CPUS?_.*(TASK|GPU)|CPU_BIND.*|TRES_.*|MEM_PER_.*|DIST.*"
    r"|GPUS(_PER_.*)?|GPU_BIND|GRES.*|HINT|THREADS_PER_CORE|OOM_KILL_STEP)"
)


class Route(Enum):
    SRUN = "srun"
    MPIEXEC = "mpiexec"


class Place(NamedTuple):
    """Where a part of a world is."""

    host: str
    #: Slurm's name for the node, and its place in the job.
    slurm_node: str
    node: int
    #: Where its ranks' wrappers connect.
    socket: str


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
        "I_MPI_HYDRA_RMK": "user",
        "I_MPI_HYDRA_BOOTSTRAP": "fork",
        "I_MPI_HYDRA_HOST_FILE": str(Path(__file__).with_name("localhost.txt")),
        "I_MPI_PIN": "0",
        "SLURM_OVERLAP": "1",
    }


def _slurm_plugin(site: Site, mpi: Mpi) -> str | None:
    """Return srun's --mpi. That of the cluster's own ranks is right only for the same MPI."""
    if site.steps is None:
        return None
    if site.mpi and site.mpi.mpiexec == mpi.mpiexec and site.steps.plugin:
        return site.steps.plugin
    return _offered_plugin(mpi)


@cache
def _offered_plugin(mpi: Mpi) -> str | None:
    return launchers.slurm_plugin(mpi, heed_site=False) if shutil.which("srun") else None


@cache
def _may_be_preempted() -> bool:
    partition = os.environ.get("SLURM_JOB_PARTITION")
    if not partition:
        return False
    try:
        modes = query("sinfo", "--noheader", f"--partition={partition}", "--format=%M").checked()
    except Unanswered:  # nor would the controller make a step
        return True
    return not {"CANCEL", "REQUEUE"}.isdisjoint(re.split(r"\W+", modes))


def _ranks_per_node(places: Sequence[Place]) -> int | None:
    """Return the ranks on each node, if Slurm can be told the layout by that alone."""
    nodes = [place.node for place in places]
    *full, last = Counter(nodes).values()
    if nodes == sorted(nodes) and all(count == full[0] >= last for count in full):
        return max([*full, last])
    return None


def routes(site: Site, mpi: Mpi, places: Sequence[Place]) -> list[Route]:
    """The best first. `places` are by rank.

    Under PMIx only mpiexec notices a rank that leaves without MPI_Finalize. And where Slurm is
    told each rank's node, MPICH's ranks share no memory before Slurm 24.05. At the SIGTERM that
    begins a pre-emption's grace time, srun kills its ranks, which could then not save.
    """
    plugin = _slurm_plugin(site, mpi)
    if plugin is None:
        return [Route.MPIEXEC]
    if not mpi.has_own_mpiexec:
        return [Route.SRUN]
    if len(places) == 1 or plugin.startswith("pmix") or not _ranks_per_node(places):
        return [Route.MPIEXEC, Route.SRUN]
    if _may_be_preempted():
        return [Route.MPIEXEC, Route.SRUN]
    return [Route.SRUN, Route.MPIEXEC]


def command(
    site: Site,
    route: Route,
    mpi: Mpi,
    name: str,
    places: Sequence[Place],
    env: Mapping[str, str],
) -> Launcher:
    """Return the launcher's command. `places` are by rank, and the first is on this node."""
    hostfile = Path(places[0].socket).with_name("hosts")
    env, own_node = mpi_library.environment(mpi) | dict(env), on_own_node(len(places))
    if route is Route.SRUN:
        env = {k: v for k, v in env.items() if not (k in own_node or _OF_SLURM_STEP.fullmatch(k))}
        launcher = _srun(site, mpi, name, places=places, hostfile=hostfile)
    else:
        env = own_node | env
        del env["I_MPI_HYDRA_HOST_FILE"]
        launcher = _mpiexec(site, mpi, [place.host for place in places], hostfile)
    sockets: dict[str, list[str]] = {}
    for rank, place in enumerate(places):
        sockets.setdefault(place.socket, []).append(str(rank))
    table = [word for path, ranks in sockets.items() for word in (path, ",".join(ranks))]
    return Launcher([*launcher.command, *WRAPPER, *table], env | dict(launcher.env))


def _srun(site: Site, mpi: Mpi, name: str, places: Sequence[Place], hostfile: Path) -> Launcher:
    words = ["srun", "--overlap", f"--job-name={name}", f"--mpi={_slurm_plugin(site, mpi)}"]
    words += [f"--ntasks={len(places)}", "--mem=0", "--cpu-bind=none"]
    words += ["--kill-on-bad-exit=1", "--wait=0"]
    if site.offer.gpus:  # or the step would ask for those of the whole job
        words.append(f"--gpus-per-node={site.offer.gpus}")
    nodes = [place.slurm_node for place in places]
    if each := _ranks_per_node(places):
        names = list(dict.fromkeys(nodes))
        words += [f"--nodes={len(names)}", f"--nodelist={','.join(names)}"]
        return Launcher([*words, f"--distribution=plane={each}"])
    hostfile.write_text("".join(f"{node}\n" for node in nodes))
    return Launcher([*words, "--distribution=arbitrary"], {"SLURM_HOSTFILE": str(hostfile)})


def _mpiexec(site: Site, mpi: Mpi, hosts: Sequence[str], hostfile: Path) -> Launcher:
    on_one_machine = launchers.local(Job("", None, "", nodes=len(hosts)), mpi)
    if not site.is_remote:
        return on_one_machine
    words = [on_one_machine.command[0], "-n", str(len(hosts))]
    hostfile.write_text("".join(f"{host}\n" for host in hosts))
    if "/pals/" in os.path.realpath(words[0]):  # HPE Cray's, which reaches the nodes by itself
        return Launcher([*words, "--hostfile", str(hostfile), "--cpu-bind", "none"])
    agent = hostfile.with_name(AGENT)
    agent.write_text(_AGENT.format(worker=os.getpid()))
    if mpi.is_open_mpi:
        words += ["--hostfile", str(hostfile), "--map-by", "seq", "--bind-to", "none"]
        settings = {"agent": f"/bin/bash {agent}", "no_tree_spawn": "1", "disable_qrsh": "1"}
        env = {f"OMPI_MCA_plm_rsh_{name}": value for name, value in settings.items()}
        env |= {f"PRTE_MCA_plm_ssh_{name}": value for name, value in settings.items()}
        return Launcher(words, env | {"OMPI_MCA_orte_leave_session_attached": "1"})
    hostfile.write_text("".join(f"{host}:{len(list(run))}\n" for host, run in groupby(hosts)))
    option = "-bootstrap" if mpi.vendor == "Intel MPI" else "-launcher"
    words += [option, "rsh", f"{option}-exec", "/bin/bash", "-machinefile", str(hostfile)]
    names = ("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS")
    return Launcher([*words, "-genvnone"], dict.fromkeys(names, str(agent)))
