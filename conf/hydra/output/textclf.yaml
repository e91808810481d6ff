# @package hydra
# The microseconds keep apart runs that start in the same second.
run:
  dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_${hydra.job.name}
sweep:
  dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
  subdir: ${hydra.job.num}
