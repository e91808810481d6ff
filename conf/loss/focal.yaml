name: focal
gamma: null  # null means the default value in textclf_torch.losses.FocalLoss
