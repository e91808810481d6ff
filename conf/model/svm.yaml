defaults:
  - logistic
  - _self_

name: svm
