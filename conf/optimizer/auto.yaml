name: auto
lr: null  # of sgd and adam; null is worked out from the data
momentum: 0.9  # of sgd
schedule: linear  # or cosine, constant
lazy: false  # a step touches only its batch's features
tolerance: 1.0e-05  # of auto and lbfgs
