defaults:
  - default
  - _self_

weighting: tfidf
