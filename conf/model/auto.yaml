defaults:
  - logistic
  - _self_

name: auto
