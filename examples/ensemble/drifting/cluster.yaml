name: "ens-{{ dir }}"  # the name of this folder
system: slurm          # add account and queue, if your site needs them
cpus_per_task: 1
memory: 1G
walltime: 15m
