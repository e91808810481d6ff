defaults:
  - logistic
  - _self_

name: nbsvm
