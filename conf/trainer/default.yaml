device: auto  # cpu, cuda or cuda:N
epochs: null  # or iterations of a full-batch solver; null is the optimizer's own limit
batch_size: 256  # of sgd, adam and custom
patience: null  # stop after this many epochs with no better validation loss
checkpoint_seconds: 60.0  # between checkpoints; null for none
resume: null  # the folder of an interrupted run
timeout_seconds: 1800.0  # under torchrun, how long a rank waits for the others
