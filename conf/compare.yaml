defaults:
  - shared/bootstrap@bootstrap
  - _self_

runs: null  # run folders, sweep folders, globs, or files with label and predicted columns
metric: accuracy  # or macro_f1, micro_f1, which a paired permutation test decides
correction: holm  # or bonferroni, none; across all pairs
alpha: 0.05  # the significance level
data:
  label_separator: null  # in a file with several labels in a cell
  group: null  # a column of other systems' files, whose groups are tested whole
  encoding: utf-8  # of other systems' files
