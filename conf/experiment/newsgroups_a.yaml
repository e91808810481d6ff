# @package _global_
# Model A of the case study: the 5,000 most frequent words, and an L2 penalty.
defaults:
  - override /data: newsgroups
  - override /features: tfidf

features:
  tokenizer: sklearn
  stop_words: english
  sublinear_tf: false
  word_ngrams: [1, 1]
  max_features: 5000
penalty:
  C: 1.0
