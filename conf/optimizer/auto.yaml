name: auto
_target_: null  # of optimizer=custom: a torch.optim class; any other key is an argument of it
lr: null  # of sgd, adam and custom; null is worked out from the data, or is the class's own
momentum: 0.9  # of sgd
schedule: linear  # or cosine, constant
lazy: false  # a step touches only its batch's features
tolerance: 1.0e-05  # of auto, cg and lbfgs
