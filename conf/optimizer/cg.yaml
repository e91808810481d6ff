defaults:
  - auto
  - _self_

name: cg
