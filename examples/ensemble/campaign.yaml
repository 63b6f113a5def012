name: campaign
system: slurm
cpus_per_task: 2
memory: 1G
walltime: 1m                   # of each job of workers
head_options: {walltime: 10m}  # of the job that runs the script
resubmit: 2                    # should that not be enough
