"""Count word and character n-grams, word pairs, first words and patterns, without PyTorch.

Start with `featurizer.py`. A "term" is anything that is counted and gets a column, such as a word
or a bigram. A text passes through `tokenizer.py`, then through the blocks of `blocks.py`, which
look up its terms, and then through `count_matrix.py`, which counts them into a sparse row.
"""
