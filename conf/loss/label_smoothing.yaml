name: label_smoothing
smoothing: 0.1
