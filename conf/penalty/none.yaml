defaults:
  - l2
  - _self_

name: none
