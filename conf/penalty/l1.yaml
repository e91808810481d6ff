defaults:
  - l2
  - _self_

name: l1
