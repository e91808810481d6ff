# A sweep's jobs as one Slurm array. Set the partition and account with hydra.launcher.partition=...
defaults:
  - submitit_slurm
  - _self_

cpus_per_task: 4
mem_gb: 16
timeout_min: 120
array_parallelism: 32
