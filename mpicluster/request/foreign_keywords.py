"""Keywords that people bring from dask-jobqueue, LocalCluster and sbatch, and ours for each."""

_OURS = {
    "cpus_per_task": "cores job_cpu ncpus cpus threads nthreads threads_per_worker",
    "memory": "job_mem mem memory_limit",
    "walltime": "time time_limit",
    "{system}_extra": "job_extra_directives resource_spec extra qos constraint reservation gres",
    "job_extra": "job_script_prologue env_extra",
    "skip_directives": "job_directives_skip header_skip",
    "name": "job_name",
    "account": "project",
    "queue": "partition",
    "nworkers": "n_workers nodes",
    "workdir": "log_directory shared_temp_directory",
    "tls": "security protocol",
    "interface": "host",
    "python": "worker_command",
    "template": "shebang",
    'env={{"DASK_TEMPORARY_DIRECTORY": ...}}': "local_directory",
    'env={{"MPICLUSTER_STARTUP_TIMEOUT": ...}}': "death_timeout",
    "env with Dask's DASK_* variables": "worker_extra_args scheduler_options silence_logs",
    "cluster.dashboard_link": "dashboard_address",
}
_NEEDLESS = "nanny asynchronous loop config_name job_cls scheduler_cls lsf_units use_stdin"


def advice(keyword: str, system: str) -> str | None:
    for ours, theirs in _OURS.items():
        if keyword in theirs.split():
            return f"use {ours.format(system=system)} instead"
    return "leave it out" if keyword in _NEEDLESS.split() else None
