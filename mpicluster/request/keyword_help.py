"""What `help()` shows for every constructor, below the constructor's own docstring."""

KEYWORDS = """\
Keyword Args:
    nworkers: Nodes. Each runs one MPI rank.
    cpus_per_task: CPUs per node. By default a whole node.
    memory: Per node, with a unit: "16G". By default all of a whole node, else the site's default.
    walltime: Such as "01:30:00", "90m" or a timedelta. A bare number is minutes.
    gpus: Per node. "a100:4" names their type too.
    tasks_max: Retire a group of workers after so many tasks.
    max_retries: Retries in a row. By default 5 with a list, else 0.
    processes: Dask workers per node. By default Dask's own split, as far as each gets 2 GiB,
        and one where there are GPUs. "auto" is that split whatever the memory.
    exclusive: Take whole nodes. By default true without `cpus_per_task`.
    skip_directives: Options of ours that the site forbids, such as ["--mem"].
    job_extra: Shell lines to run before the ranks start, such as "module load openmpi".
    env: Variables for the job, as a mapping.
    interface: The network interface. By default a fast fabric, if every node has it.
    python: The interpreter on the nodes, or a command that runs one. By default this one.
    launcher: The command that starts one rank on each node. By default chosen for the MPI.
    template: A Jinja template for the job script, as a file or as text.
    name: The job's name. It need not be unique.
    tags: Labels, by which `mpicluster.stop` can select it.
    workdir: The folder for its records and logs, which the nodes must see.
    after: Clusters, their names or job ids that must end well first.
    preload: Modules to import once on each node. By default the safe ones that you have imported.
    reuse: Return the live cluster of this `name`, if there is one.
    submit: False only renders `job_script`.
    tls: Encrypt and authenticate Dask's traffic.
    grace: End after this long with no driver and no work. None is never.
    idle_timeout: End after this long with no task, such as "30m".
    head: Where the scheduler runs: "shared" with the first workers, in a "job" of its own, or
        "here" on this host.
    head_options: Keywords for the head's own job, such as {"memory": "8G"}.
    pools: Named sets of nodes, each with its own keywords: {"post": {"memory": "4G"}}.

`queue`, `cpus_per_task`, `memory`, `walltime`, `gpus` and `tasks_max` also take a list, with one
value for each attempt. Defaults can be set in Dask's configuration, under `mpicluster.<system>`.
"""
