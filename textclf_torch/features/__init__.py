"""Turn input rows into features: n-grams, an encoder's vectors, or a table's other columns.

Each kind of features is a "block" of adjacent columns in the model's feature matrix, and is made by
a featurizer. `base.py` has the protocol that every featurizer follows.
"""
