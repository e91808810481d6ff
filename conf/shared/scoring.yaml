defaults:
  - bootstrap@bootstrap
  - _self_

evaluation:
  beta: 2.0  # of the F-beta score
report:
  top_terms: 10  # terms to list for each label
  mistakes: 20  # how many to show, the most confident first
  tensorboard: true  # false writes no tensorboard/
