"""The command line: it turns key=value arguments into settings, and prints results and errors.

This is the only package that imports Hydra.
"""

from textclf_torch.cli.entry import run_command

__all__ = ["run_command"]
