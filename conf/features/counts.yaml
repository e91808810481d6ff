weighting: counts
