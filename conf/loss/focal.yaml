name: focal
gamma: null  # null is the default of textclf_torch.losses.FocalLoss
