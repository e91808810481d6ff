"""Turn rows into blocks of features. `base.py` has the protocol that every block follows."""
