name: l2
C: null  # as in scikit-learn; null is 30, or 1 for svm and nbsvm
strength: null  # in place of C: 1 / (C * rows), which is PyTorch's weight_decay
l1_ratio: 0.5  # of elastic_net
