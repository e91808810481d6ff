defaults:
  - default
  - _self_

weighting: binary
