defaults:
  - none
  - _self_

model: small
