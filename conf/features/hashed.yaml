defaults:
  - default
  - _self_

n_buckets: 1048576
