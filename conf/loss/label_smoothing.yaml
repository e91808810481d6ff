name: label_smoothing
smoothing: null  # null means the default value in textclf_torch.losses.LabelSmoothing
