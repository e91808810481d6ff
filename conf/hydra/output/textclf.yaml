# @package hydra
# The names include microseconds (%f), so that runs started in the same second get separate folders.
run:
  dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_${hydra.job.name}
sweep:
  dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
  subdir: ${hydra.job.num}
