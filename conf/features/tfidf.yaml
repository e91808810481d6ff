weighting: tfidf
