defaults:
  - data: files
  - shared/reading@data
  - shared/scoring@_global_
  - _self_

model: null  # a run's folder, or its model/
trainer:
  device: auto  # cpu, cuda or cuda:N
encoder:
  model: null  # the new place of an encoder's folder that has moved since training
