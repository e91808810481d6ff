"""Hydra's groups and experiments. A wheel installs this folder as `textclf_torch.conf`."""
