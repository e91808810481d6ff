# Any other key is an argument of the class, as in optimizer.weight_decay=0.01.
name: custom
_target_: null
lr: null
schedule: linear
