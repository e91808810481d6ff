# submitit's local executor: rehearses a cluster sweep, with a process for each job.
defaults:
  - submitit_local
  - _self_

timeout_min: 120
