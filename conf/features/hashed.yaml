n_buckets: 1048576
