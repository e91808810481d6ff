weighting: null  # tfidf, counts or binary; null is tfidf, or counts for Naive Bayes
word_ngrams: [1, 2]  # shortest and longest; null for none
char_ngrams: null  # such as [2,5]
word_pairs: null  # pair the words that are at most this many places apart
first_words: null  # count this many opening words again, as terms of their own
tokenizer: unicode  # or sklearn
token_pattern: null  # a regular expression for tokens
lowercase: true
straight_quotes: true  # read curly quotes and apostrophes as straight ones
fold_numbers: true  # read every run of 7 or more digits as one token, so that no term holds it
vocabulary: null  # a fixed list of terms
stop_words: null  # english, or a list
min_df: 1  # drop terms in fewer texts than this: a number, or a fraction
max_df: 1.0  # drop terms in more texts than this, likewise
max_features: null  # keep the most frequent terms
sublinear_tf: true  # 1 + ln(count) in place of the count
idf: smooth  # or textbook, null
norm: l2  # or null
patterns: null  # named regular expressions, as in features.patterns.url=https?://
n_buckets: null  # hash terms into this many columns
select: null  # chi2 or mutual_info
select_k: null  # the terms that features.select keeps
reduce: null  # lsa or pca
n_components: null  # the columns that features.reduce makes
