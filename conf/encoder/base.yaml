defaults:
  - none
  - _self_

model: base
