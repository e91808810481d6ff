data:
  name: files
  train: rows.csv
  validation: null
  test: null
  label_names: null
  unlabelled: null
  weak_labels: null
  train_labels: null
  validation_labels: null
  test_labels: null
  test_size: 0.2
  validation_size: null
  split_seed: 0
  group_duplicates: true
  group_near_duplicates: true
  min_class_rows: 5
  group: null
  time: null
  time_format: null
  weight: null
  history: null
  streaming: false
  scratch: null
  archive: null
  strip: true
  text: text
  label: label
  columns: null
  label_separator: null
  multilabel: null
  encoding: utf-8
  format: auto
  delimiter: null
  quoting: auto
  sheet: null
  quote: '"'
  encoding_errors: strict
  label_vectors: null
  skip_unlabelled: null
  exclude_labels: null
  decimal: null
  where: null
  skip_bad_lines: false
  merge_labels: null
  level_separator: null
  votes: false
  numeric: null
  categorical: null
  text_pair: null
  label_order: null
id_column: null
features:
  weighting: tfidf
  word_ngrams:
  - 1
  - 2
  char_ngrams: null
  word_pairs: null
  first_words: null
  tokenizer: unicode
  token_pattern: null
  lowercase: true
  straight_quotes: true
  fold_numbers: true
  tokenizer_version: 2
  vocabulary: null
  stop_words: null
  min_df: 1
  min_phrase_df: 2
  max_df: 1.0
  max_features: 150
  sublinear_tf: true
  idf: smooth
  norm: l2
  patterns: null
  n_buckets: null
  select: null
  select_k: null
  reduce: null
  n_components: null
model:
  name: logistic
  class_weight: null
  resample: null
  bias: true
  variant: multinomial
  alpha: 1.0
  metric: accuracy
  time_budget: null
  members: null
  max_megabytes: null
  exact_weights: false
loss:
  name: auto
penalty:
  name: l2
  C: null
  strength: null
  l1_ratio: 0.5
optimizer:
  name: lbfgs
  lr: null
  momentum: 0.9
  schedule: linear
  lazy: false
  tolerance: 1.0e-05
trainer:
  device: auto
  epochs: null
  batch_size: 256
  patience: null
  checkpoint_seconds: 0
  resume: null
  timeout_seconds: 1800.0
decision:
  positive: null
  threshold: null
  target_precision: null
  target_recall: null
  target_accuracy: null
  out_of_scope: null
  calibrate: false
seed: 0
encoder:
  model: null
  revision: null
  pooling: null
  prefix: null
  max_tokens: 1024
  precision: auto
  shortcuts: true
  copy: false
  distill: false
cv:
  folds: null
  stratified: true
sweep:
  metric: null
  refit: true
bootstrap:
  resamples: 50
  confidence: 0.95
  seed: 0
evaluation:
  beta: 2.0
  slices: null
report:
  top_terms: 10
  mistakes: 20
  tensorboard: false
