"""The commands: config to objects, run folders and errors. The only package that knows Hydra.

A command's own module imports nothing heavy until its config is checked, so mistakes show at once.
"""

from textclf_torch.cli.entry import run_command

__all__ = ["run_command"]
