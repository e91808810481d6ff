resamples: 10000  # 0 gives no bootstrap intervals
confidence: 0.95  # the level of every interval
seed: 0
