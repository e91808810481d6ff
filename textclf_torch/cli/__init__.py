"""The commands: overrides to settings, help, messages and exit status. Only they know Hydra."""

from textclf_torch.cli.entry import run_command

__all__ = ["run_command"]
