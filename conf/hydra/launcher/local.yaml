# Runs a sweep with submitit on this machine, one process per job, to try it out before a cluster.
defaults:
  - submitit_local
  - _self_

timeout_min: 120
