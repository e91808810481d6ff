defaults:
  - auto
  - _self_

name: sgd
