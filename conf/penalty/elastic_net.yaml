defaults:
  - l2
  - _self_

name: elastic_net
