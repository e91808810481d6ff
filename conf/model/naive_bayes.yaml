defaults:
  - logistic
  - _self_

name: naive_bayes
