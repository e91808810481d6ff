defaults:
  - l2
  - _self_

name: weight_decay
