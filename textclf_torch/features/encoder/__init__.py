"""Features from a pretrained sentence encoder, which is frozen and never fine-tuned.

`source.py` finds the encoder's files, `windows.py` tokenizes texts, and `network.py` runs the
transformer. `encoding.py` puts those behind a disk cache, and `featurizer.py` scales the vectors.
`linear_layers.py` speeds up a CPU, and `gate.py` lets a model skip the texts that it is sure of.
"""
