"""`textclf COMMAND` and `python -m textclf_torch COMMAND`: list the commands, or run one."""

import difflib
import os
import sys
from importlib import import_module

_COMMANDS = {
    "train": "Train a classifier, test it, and write the model and a report.",
    "predict": "Label new texts with a saved model.",
    "evaluate": "Score a saved model on labelled texts.",
    "explain": "Show why a model gives a text its label.",
    "compare": "Test whether one model is really better than another.",
    "audit": "Find wrong labels, duplicates and drift, and choose texts to label.",
    "update": "Train a run again with new and corrected labels.",
    "shares": "Estimate how common each class is in a corpus.",
    "export": "Export a model to ONNX, to run it without this package.",
    "serve": "Answer over HTTP, with a page to try the model.",
}
_USAGE = """\
Usage: textclf COMMAND [key=value ...]

{commands}

To start, run: textclf train data.train=FILE
For a command's examples and settings, run: textclf COMMAND --help"""


def main(arguments: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command == "help" and rest:
        command, rest = rest[0], ["--help"]
    if command in _COMMANDS:
        # As under python -m, a user's own loss or callback may be a module in the current folder.
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return int(import_module(f"textclf_torch.{command}").main(rest))
    if command == "--version":
        from importlib.metadata import version

        print(f"textclf_torch {version('textclf_torch')}")
        return 0
    lines = (f"  {name:<10}{job}" for name, job in _COMMANDS.items())
    usage = _USAGE.format(commands="\n".join(lines))
    if command in ("help", "--help", "-h"):
        print(usage)
        return 0
    close = difflib.get_close_matches(command, _COMMANDS, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    print(f"Error: There is no command {command!r}.{hint}\n\n{usage}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    raise SystemExit(main())
