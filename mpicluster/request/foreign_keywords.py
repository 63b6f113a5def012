"""Keywords and files that people bring from other tools, and ours for each."""

_OURS = {
    "cpus_per_task": "cores job_cpu ncpus cpus threads nthreads threads_per_worker",
    "memory": "job_mem mem memory_limit",
    "walltime": "time time_limit",
    "{system}_extra": "job_extra_directives resource_spec extra qos constraint reservation gres",
    "job_extra": "job_script_prologue env_extra",
    "skip_directives": "job_directives_skip header_skip",
    "name": "job_name",
    "account": "project bank",
    "queue": "partition",
    "nworkers": "n_workers nodes",
    "workdir": "log_directory shared_temp_directory",
    "tls": "security protocol",
    "interface": "host",
    "python": "worker_command",
    "template": "shebang",
    'env={{"DASK_TEMPORARY_DIRECTORY": ...}}': "local_directory",
    'env={{"MPICLUSTER_STARTUP_TIMEOUT": ...}}': "death_timeout",
    "Dask's configuration": "worker_extra_args scheduler_options silence_logs",
    "cluster.dashboard_link": "dashboard_address",
}
_NEEDLESS = "nanny loop config_name job_cls scheduler_cls lsf_units use_stdin"

_MERLIN = (
    "this is a Merlin or Maestro study, not a cluster's spec. Put the keys of its batch block at "
    "the top of a file of their own, with system for type, account for bank, nworkers for nodes"
)
_DASK = (
    "this is Dask's configuration, not a cluster's spec. It belongs in ~/.config/dask/, from "
    "where it reaches every cluster"
)
#: By a key at the top, what a file is that was given as a spec.
FILES = {
    "jobqueue": "this is dask-jobqueue's configuration, not a cluster's spec. With it in "
    "~/.config/dask/, `mpicluster doctor --save --system slurm` makes our defaults from it",
    **dict.fromkeys(["batch", "merlin", "study"], _MERLIN),
    **dict.fromkeys(["distributed", "mpicluster", "labextension"], _DASK),
}


def advice(keyword: str, system: str) -> str | None:
    for ours, theirs in _OURS.items():
        if keyword in theirs.split():
            return f"use {ours.format(system=system)} instead"
    if keyword == "asynchronous":
        return "leave it out, as every cluster can be awaited"
    return "leave it out" if keyword in _NEEDLESS.split() else None
