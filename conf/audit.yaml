defaults:
  - train@_global_
  - _self_

input: null  # unlabelled texts, to choose what to label next and to test for drift
audit:
  similarity: 0.8  # the share of words and bigrams that near-duplicates have in common
  to_label: 1000  # the most rows of to_label.csv
  significance: 0.05  # the level of the test of drift
