defaults:
  - default
  - _self_

device: cuda
