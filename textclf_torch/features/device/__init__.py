"""Count and weight n-grams with PyTorch operations, so that the work can run on a GPU.

The terms and values equal those that `features/ngrams/` computes on the CPU, which is called the
"host" here. The device does all the work for each character and token. The host receives only the
distinct strings of each chunk of texts, and keeps the vocabulary.
"""
