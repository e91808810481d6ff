"""The Hydra configs of the commands. Installed as `textclf_torch.conf`."""
