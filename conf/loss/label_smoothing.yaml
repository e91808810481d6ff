name: label_smoothing
smoothing: null  # null is the default of textclf_torch.losses.LabelSmoothing
