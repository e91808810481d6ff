"""The n-grams of `ngrams/`, counted and weighted by tensor operations on any device.

The terms and the values are those of the host. The device does all that is done for each
character or token, and the host sees only each chunk's distinct strings, which it keeps.
"""
