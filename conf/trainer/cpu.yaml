defaults:
  - default
  - _self_

device: cpu
