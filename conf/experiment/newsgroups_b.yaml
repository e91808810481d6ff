# @package _global_
# Model B of the case study: 20,000 words and bigrams, and an L1 penalty.
defaults:
  - override /data: newsgroups
  - override /features: tfidf
  - override /penalty: l1

features:
  tokenizer: sklearn
  stop_words: english
  sublinear_tf: false
  max_features: 20000
  min_df: 2
  min_phrase_df: 1  # As in scikit-learn, two copies of one post count as two texts.
penalty:
  C: 0.5
