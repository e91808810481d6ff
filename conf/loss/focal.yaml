name: focal
gamma: 2.0
