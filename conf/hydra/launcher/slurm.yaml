# One Slurm task for each job, with as many GPUs as it uses. Set hydra.launcher.partition and the like for your cluster.
defaults:
  - submitit_slurm
  - _self_

gpus_per_node: 1
cpus_per_task: 16
mem_gb: 128
timeout_min: 120
array_parallelism: 8
