"""Count and weight n-grams with PyTorch operations, so that the work can run on a GPU.

The terms and values equal those that `features/ngrams/` computes on the CPU, which is called the
"host" here. The device tokenizes and counts. The host normalises the texts and keeps the
vocabulary, in which it looks up only the distinct strings of each chunk of texts.
"""
