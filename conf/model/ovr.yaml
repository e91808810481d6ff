defaults:
  - logistic
  - _self_

name: ovr
