weighting: binary
