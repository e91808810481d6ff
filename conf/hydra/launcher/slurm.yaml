# Submits a sweep's jobs as one Slurm job array. Choose the partition and the account with
# hydra.launcher.partition=NAME and hydra.launcher.account=NAME.
defaults:
  - submitit_slurm
  - _self_

cpus_per_task: 4
mem_gb: 16
timeout_min: 120
array_parallelism: 32
