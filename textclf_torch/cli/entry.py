"""Run a command line: parse its flags, call the command, and turn errors into an exit status."""

import argparse
import atexit
import gc
import io
import os
import sys

from textclf_torch._core.failures import explain_out_of_memory
from textclf_torch._core.signals import restoring_sigterm
from textclf_torch.cli.help import help_text
from textclf_torch.cli.messages import command_messages, say
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import USER_ERRORS, describe_error

# A shell gives these statuses to a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


@restoring_sigterm()
def run_command(command: str, usage: str, arguments: list[str] | None = None) -> int:
    """Run a command such as "train", and return its exit status.

    `usage` is the start of the --help text, and `arguments` defaults to the process's own. A user's
    mistake prints one message, with no traceback, and gives the status 1.
    """
    # Windows would write to a pipe in its local code page, and would add a \r to a line break
    # inside a CSV cell.
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    if os.name == "nt":
        arguments = without_single_quotes(sys.argv[1:] if arguments is None else arguments)
    flags, unknown = _parser(command).parse_known_intermixed_args(arguments)
    flags.multirun |= "hydra.mode=MULTIRUN" in flags.overrides
    status = 0
    with command_messages("sweep" if flags.multirun else command):
        try:
            if unknown:
                raise InputError(
                    f"There is no option {unknown[0].partition('=')[0]}. Settings are given as "
                    "key=value, with no dashes. --help lists them."
                )
            if flags.help:
                print(help_text(command, usage))
            else:
                with explain_out_of_memory(
                    f"running {command}", "Try `streaming=True`, or `min_df=2`."
                ):
                    status = _dispatch(command, flags)
            sys.stdout.flush()
        except BrokenPipeError:
            # The program that reads our output, such as `head`, has exited. Send what is left to
            # /dev/null, or Python would report the error again when it flushes on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _BROKEN_PIPE
        except KeyboardInterrupt as interrupt:
            say(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]))
            return _INTERRUPTED
        except USER_ERRORS as error:
            if os.environ.get("HYDRA_FULL_ERROR") == "1":
                raise
            say(f"Error: {describe_error(error)}")
            return 1
    return status


def without_single_quotes(arguments: list[str]) -> list[str]:
    """Read single quotes as a POSIX shell does, since cmd.exe passes them on and splits at spaces.

    So the manual's 'text=I was charged twice' works there too. A quote that is not closed, or that
    starts neither an argument nor a value, is left alone.
    """
    joined = []
    rest = list(arguments)
    while rest:
        first = rest[0]
        key, _, value = first.partition("=")
        n_parts = 1
        if first.startswith("'") or (value.startswith("'") and " " not in value):
            ends = (n for n, part in enumerate(rest, start=1) if part.endswith("'"))
            n_parts = next(ends, 1)
        argument, rest = " ".join(rest[:n_parts]), rest[n_parts:]
        is_quoted = key.startswith("'") and argument.endswith("'")
        joined.append(argument[1:-1] if is_quoted else argument)
    return joined


def collect_garbage_less_often() -> None:
    """Make Python's garbage collector run rarely, and skip its pass at exit.

    Importing PyTorch and scikit-learn creates so many objects that scanning them takes a second.
    """
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def _dispatch(command: str, flags: argparse.Namespace) -> int:
    collect_garbage_less_often()
    # By default PyTorch's idle OpenMP threads spin, and take CPU time from the threads at work.
    # This variable has an effect only if it is set before PyTorch is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # These imports are late so that --help does not wait for Hydra.
    from textclf_torch.cli import commands
    from textclf_torch.cli.composition import Composer

    with Composer(command, flags) as composer:
        if flags.cfg or flags.info:
            composer.show()
            return 0
        if not (flags.multirun or composer.asks_for_sweep()):
            result = composer.run(getattr(commands, command))
            return result if isinstance(result, int) else 0
    if command != "train":
        raise InputError(f"Only train can sweep. Run {command} once for each value.")
    flags.multirun = True  # In a sweep, commas in the arguments separate values.
    with Composer(command, flags) as composer:
        commands.sweep(composer)
    return 0


def _parser(command: str) -> argparse.ArgumentParser:
    """Return a parser for the key=value arguments and Hydra's standard flags, such as -m."""
    name = f"python -m textclf_torch.{command}"
    parser = argparse.ArgumentParser(name, "%(prog)s [key=value ...] [--help]", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=topics)
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    return parser
