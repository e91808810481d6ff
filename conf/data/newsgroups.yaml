defaults:
  - files
  - _self_

name: newsgroups
