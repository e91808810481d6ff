"""Run the CUDA tests and NCCL with one rank, and print a table of the GPU's speeds.

    scripts/check_gpu [STEP ...] [--data FOLDER]
    scripts/check_gpu --device cpu --scale 0.001      # a rehearsal, with no GPU

It needs the `test` extra and no network, and ends within 8 minutes. Each step has a process of its
own. One that fails or runs out of time is named, the others go on, and the status is 1.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

# Each step's seconds. It may also use what the earlier steps have left.
STEPS = {
    "tests": 140,
    "one_rank": 20,
    "start": 15,
    "tfidf": 40,
    "text_to_model": 60,
    "auto": 95,
    "minibatch": 30,
    "encoding": 45,
    "products": 20,
}
_ALL_SECONDS, _SECONDS_TO_STOP = 475, 3


def run_part(name: str, arguments: argparse.Namespace) -> None:
    from speed.bench import Bench

    warnings.simplefilter("ignore")
    part = getattr(
        import_module("speed.products" if name == "products" else "speed.gpu_parts"), name
    )
    for row in part(Bench(arguments.data, arguments.device), arguments.scale):
        print(row, flush=True)


def run_step(name: str, arguments: argparse.Namespace, seconds: float) -> str | None:
    """Print what a step finds. Return why it failed, if it did."""
    if name == "tests":
        command = [
            "-m",
            "pytest",
            "-q",
            "-rfE",
            "--tb=short",
            "-m",
            "cuda",
            f"{ROOT}/tests/devices",
        ]
    else:
        command = [__file__, name, "--in-process", "--data", str(arguments.data.resolve())]
        command += ["--device", arguments.device, "--scale", str(arguments.scale)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with subprocess.Popen([sys.executable, *command], env=offline, cwd=ROOT) as process:
        try:
            status = process.wait(seconds - _SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            # Interrupted, pytest still reports what has failed so far.
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
            process.kill()
            return f"was stopped after {seconds:.0f} s; run it alone, or with a smaller --scale"
    return f"failed with status {status}" if status else None


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)}; all by default")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--scale", type=float, default=1, help="the share of the full sizes to use")
    parser.add_argument(
        "--data",
        type=Path,
        help="holds newsgroups, cooking and imdb; a set that is missing gets generated texts",
    )
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.steps if name not in STEPS]:
        parser.error(f"there is no step named {unknown[0]}. Choose from {', '.join(STEPS)}.")
    if not 0.001 <= arguments.scale <= 1:
        parser.error("--scale must be from 0.001 to 1.")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder.")
    # This folder has none of the sets.
    arguments.data = arguments.data or Path(__file__).parent
    if arguments.in_process:
        return run_part(arguments.steps[0], arguments)

    from speed.bench import HEADER, Bench

    from textclf_torch.errors import InputError

    try:
        print(Bench(arguments.data, arguments.device).describe(["torch"]), end="\n\n", flush=True)
    except (InputError, RuntimeError) as error:
        sys.exit(f"Error: {str(error).partition(' Try ')[0]} To rehearse, see --help.")
    names, failures = [name for name in STEPS if name in (arguments.steps or STEPS)], []
    first_row = next((name for name in names if name not in ("tests", "one_rank")), None)
    for number, name in enumerate(names):
        if name == first_row:
            print(f"\n{HEADER}", flush=True)
        deadline = started + _ALL_SECONDS - sum(STEPS[later] for later in names[number + 1 :])
        if failure := run_step(name, arguments, deadline - time.monotonic()):
            failures.append(f"The step {name} {failure}.")
    print(f"\nThis took {time.monotonic() - started:.0f} s.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
