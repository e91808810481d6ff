defaults:
  - none
  - _self_

model: multilingual
