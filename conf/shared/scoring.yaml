defaults:
  - bootstrap@bootstrap
  - _self_

evaluation:
  beta: 2.0  # of the F-beta score
report:
  top_terms: 10  # for each label
  mistakes: 20  # the most confident ones
  tensorboard: true
