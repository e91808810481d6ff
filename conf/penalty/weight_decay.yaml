name: weight_decay
