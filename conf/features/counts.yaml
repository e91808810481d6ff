defaults:
  - default
  - _self_

weighting: counts
