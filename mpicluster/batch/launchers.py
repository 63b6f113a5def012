"""The command that starts one rank on each node of a job, for each batch system and MPI."""

import os
import re
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..base import files
from ..base.units import count
from ..errors import ClusterError, InvalidRequest
from . import runner
from .job import Job

_OPEN_MPI_SPREAD = ["--map-by", "node", "--bind-to", "none"]
#: Where the site asks for it, one worker's kill for memory would end all the others.
_OF_CLUSTERS_STEP = {"SLURM_OOM_KILL_STEP": "0"}
#: Under srun, Open MPI 4.1 crashes if a message comes while MPI_Init still waits for the ranks'
#: addresses. With this it waits later, which fails in another way if two ranks share a node.
_LATE_WAIT = "OMPI_MCA_pmix_base_async_modex"
#: Stands in for ssh, which nodes often refuse. pbs_tmrsh alone runs no shell, as mpiexec expects.
_PBS_AGENT = """#!/bin/sh
host=$1; shift
exec {tmrsh} "$host" /usr/bin/env "PATH=$PATH" ${{LD_LIBRARY_PATH:+"LD_LIBRARY_PATH=$LD_LIBRARY_PATH"}} /bin/sh -c "$*"
"""  # noqa: E501


class Mpi(NamedTuple):
    """The library that mpi4py loads in the job."""

    vendor: str
    version: str
    #: Its own mpiexec, or else any that was found.
    mpiexec: str | None
    #: Installed in the Python environment, so built with no knowledge of this site.
    bundled: bool
    has_own_mpiexec: bool = False

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"


class Launcher(NamedTuple):
    """A command that starts one rank on each node, and ends them all if one fails."""

    command: Sequence[str]
    env: Mapping[str, str] = {}


def _mpiexec(job: Job, mpi: Mpi) -> list[str]:
    if mpi.mpiexec is None:
        raise InvalidRequest(
            f"mpi4py loads {mpi.vendor} {mpi.version}, but its mpiexec is not on the PATH. "
            "Load its module in job_extra, or name it in launcher"
        )
    return [mpi.mpiexec, "-n", str(job.nodes)]


def _hydra(mpi: Mpi, starter: str, hosts: Sequence[str]) -> list[str]:
    option = "-bootstrap" if mpi.vendor == "Intel MPI" else "-launcher"
    options = [option, starter, "-ppn", "1"]
    if hosts:
        options += ["-hosts", ",".join(hosts)]
    return options + _without_gpu_variables()


def _for_all_nodes() -> list[str]:
    """The names of our variables, less those of this node's devices and its place in the job."""
    own = ("PBS_", "HOSTNAME", *runner.GPU_VARIABLES)
    return [name for name in os.environ if name.isidentifier() and not name.startswith(own)]


def _without_gpu_variables() -> list[str]:
    """Hydra would give every node the numbers of the first one's GPUs."""
    if os.environ.keys().isdisjoint(runner.GPU_VARIABLES):
        return []
    return ["-genvlist", ",".join(_for_all_nodes())]


def slurm_plugin(mpi: Mpi, heed_site: bool = True) -> str | None:
    """Return the value for srun's --mpi, or None if the library's mpiexec must start the ranks."""
    chosen = os.environ.get("SLURM_MPI_TYPE", "none")
    # A site chooses for its own MPI, which a wheel is not.
    if heed_site and chosen != "none" and (not mpi.bundled or chosen == "pmi2"):
        return chosen
    if mpi.vendor == "Intel MPI":
        return None
    offered = runner.run(["srun", "--mpi=list"])
    plugins = set(re.findall(r"\w+", offered.out + offered.err))
    wanted = ["pmix"] if mpi.is_open_mpi else ["pmi2"]
    if "CRAY_MPICH_DIR" in os.environ and not (mpi.bundled or mpi.is_open_mpi):
        wanted.insert(0, "cray_shasta")
    if not mpi.bundled:
        wanted.insert(0, "pspmix")
    return next((name for name in wanted if name in plugins), None)


def slurm(job: Job, mpi: Mpi) -> Launcher:
    plugin = slurm_plugin(mpi)
    if plugin is None:
        command = _mpiexec(job, mpi) + (_OPEN_MPI_SPREAD if mpi.is_open_mpi else ["-ppn", "1"])
        if not mpi.is_open_mpi:
            command += _without_gpu_variables()
        return Launcher(command, _OF_CLUSTERS_STEP | {"SLURM_MPI_TYPE": "none"})
    command = ["srun", f"--mpi={plugin}", f"--ntasks={job.nodes}", "--ntasks-per-node=1"]
    command += ["--cpu-bind=none", "--kill-on-bad-exit=1", "--wait=0"]
    cpus = os.environ.get("SLURM_CPUS_PER_TASK")
    if cpus:  # 22.05 and 23.02 do not inherit it
        command.append(f"--cpus-per-task={cpus}")
    env = dict(_OF_CLUSTERS_STEP)
    if mpi.is_open_mpi:
        env[_LATE_WAIT] = os.environ.get(_LATE_WAIT, "1")
    return Launcher(command, env)


def flux(job: Job, mpi: Mpi) -> Launcher:
    # "Exclusive" within the job's own instance: each rank gets all that its node was given.
    command = ["flux", "run", f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--exclusive"]
    command += ["--setopt=exit-timeout=none", "--setopt=exit-on-error"]
    if job.gpus:
        command.append(f"--gpus-per-task={job.gpus}")
    if mpi.is_open_mpi and int(mpi.version.partition(".")[0]) >= 5:
        command.append("--setopt=pmi=pmix")  # it no longer speaks Flux's own PMI
    return Launcher(command)


def local(job: Job, mpi: Mpi) -> Launcher:
    command = _mpiexec(job, mpi)
    if not mpi.is_open_mpi:
        command += ["-launcher", "fork", "-rmk", "user", "-hosts", "127.0.0.1"]
        return Launcher(command, {"FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"})
    command += ["--host", f"localhost:{job.nodes}", "--oversubscribe", "--bind-to", "none"]
    return Launcher(command, {"OMPI_MCA_btl": "^tcp,openib", "OMPI_MCA_ras": "^slurm"})


def lsf(job: Job, mpi: Mpi) -> Launcher:
    hosts = list(dict.fromkeys(os.environ.get("LSB_MCPU_HOSTS", "").split()[::2]))
    if 0 < len(hosts) < job.nodes:
        raise ClusterError(
            f"LSF granted {', '.join(hosts)}, not {count(job.nodes, 'node')}. Check the span "
            "in lsf_extra, and the queue's own"
        )
    spread = _OPEN_MPI_SPREAD if mpi.is_open_mpi else _hydra(mpi, "lsf", hosts[: job.nodes])
    return Launcher(_mpiexec(job, mpi) + spread)


def gridengine_slots() -> Counter[str]:
    """Return the slots on each host of the job that we are in."""
    path = os.environ.get("PE_HOSTFILE")
    granted: Counter[str] = Counter()
    text = files.read_text(Path(path)) if path else None  # a line for each queue on each host
    for host, slots in re.findall(r"^(\S+) +([0-9]+)", text or "", re.M):
        granted[host] += int(slots)
    return granted or Counter({os.uname().nodename: int(os.environ.get("NSLOTS", 1))})


def _gridengine_hosts(job: Job) -> list[str]:
    granted = gridengine_slots()
    able = [host for host, slots in granted.items() if slots >= (job.cpus or 1)]
    if len(able) < job.nodes and (job.nodes > 1 or "PE_HOSTFILE" in os.environ):
        shown = ", ".join(f"{slots} on {host}" for host, slots in granted.items())
        raise ClusterError(
            f"Grid Engine granted slots as {shown}, not {job.cpus or 1} on each of "
            f"{count(job.nodes, 'node')}. Submit it again, or name a parallel environment with "
            'a fixed allocation_rule in gridengine_extra="-pe NAME"'
        )
    return able[: job.nodes]


def gridengine(job: Job, mpi: Mpi) -> Launcher:
    hosts = _gridengine_hosts(job)
    command = _mpiexec(job, mpi)
    if mpi.is_open_mpi:
        command += _OPEN_MPI_SPREAD
    if "PE_HOSTFILE" in os.environ:
        command += ["--host", ",".join(hosts)] if mpi.is_open_mpi else _hydra(mpi, "sge", hosts)
    # -notify announces a suspension with USR1, which mpiexec passes on.
    return Launcher([*command, "/bin/sh", "-c", 'trap "" USR1; exec "$@"', "rank"])


def _pbs_agent() -> str:
    """Write the stand-in for ssh to the job's TMPDIR, which PBS removes, and return its path."""
    beside_qsub = os.path.dirname(os.path.realpath(shutil.which("qsub") or "/opt/pbs/bin/qsub"))
    tmrsh = shutil.which("pbs_tmrsh") or shutil.which("pbs_tmrsh", path=beside_qsub)
    if tmrsh is None:
        raise InvalidRequest(
            "pbs_tmrsh, which starts the ranks on the other nodes, is not on the PATH. "
            "Add it in job_extra, or set launcher"
        )
    with tempfile.NamedTemporaryFile("w", prefix="mpicluster-rsh-", delete=False) as file:
        file.write(_PBS_AGENT.format(tmrsh=shlex.quote(tmrsh)))
    os.chmod(file.name, 0o700)
    return file.name


def pbs(job: Job, mpi: Mpi) -> Launcher:
    command = _mpiexec(job, mpi)
    if "/pals/" in os.path.realpath(command[0]):  # HPE Cray's, which knows PBS
        return Launcher([*command, "--ppn", "1", "--cpu-bind", "none"])
    hosts = ",".join(dict.fromkeys(Path(os.environ["PBS_NODEFILE"]).read_text().split()))
    if mpi.is_open_mpi:
        command += ["--host", hosts, *_OPEN_MPI_SPREAD]
        # It puts its own folder first on the PATH, and /usr/bin may hold another qsub.
        command += ["/bin/bash", "-c", 'PATH=$MPICLUSTER_PATH; exec "$@"', "rank"]
        path = {"MPICLUSTER_PATH": os.environ["PATH"]}
        if job.nodes == 1:
            return Launcher(command, path)
        agent = _pbs_agent()  # a build with PBS support has no use for it
        settings = {
            "OMPI_MCA_mca_base_env_list": ";".join(dict.fromkeys([*_for_all_nodes(), *path])),
            "OMPI_MCA_plm_rsh_agent": agent,
            "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
            "OMPI_MCA_orte_leave_session_attached": "1",
            "PRTE_MCA_plm_ssh_agent": agent,
            "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        }
        return Launcher(command, settings | path)
    if job.nodes == 1:
        return Launcher([*command, "-launcher", "fork"])
    command += ["-hosts", hosts, "-ppn", "1", "-launcher", "rsh", "-launcher-exec", _pbs_agent()]
    return Launcher(command + _without_gpu_variables())
