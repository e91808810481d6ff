defaults:
  - data: files
  - shared/reading@data
  - features: default
  - encoder: none
  - model: logistic
  - loss: auto
  - penalty: l2
  - optimizer: auto
  - trainer: default
  - decision: default
  - shared/scoring@_global_
  - _self_
  - experiment: null

seed: 0  # of training; data.split_seed moves the splits
data:
  numeric: null  # columns of numbers to use as features, such as [age,rating]
  categorical: null  # columns of categories to use as features, such as [channel]
cv:
  folds: null  # cross-validate on the training rows, such as 5
  stratified: true  # keep each class's share in every fold
sweep:
  metric: null  # what -m ranks by: accuracy, macro_f1 or micro_f1; null suits the task
