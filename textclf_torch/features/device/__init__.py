"""The n-grams of `ngrams/`, counted and weighted by tensor operations on any device.

The terms and values equal those that `ngrams/` computes on the host. The device does the work for
each character and token. The host receives only each chunk's distinct strings, and stores them.
"""
