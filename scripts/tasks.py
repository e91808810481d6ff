"""Make .venv on first use, and then train or test in it. This needs only Python, on any system.

    python scripts/tasks.py install [EXTRA]    install the tested versions, with an extra
    python scripts/tasks.py train [key=value]  train a model
    python scripts/tasks.py test [--quick]     lint, check types and layers, and run pytest

The scripts `train`, `test` and `install` beside this file, and their .cmd forms, only call it.
"""

import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")


def install(extra: str = "launchers") -> None:
    """Install into .venv, unless that has been done since the requirements last changed."""
    requirements = (ROOT / name for name in ("pyproject.toml", "constraints.txt"))
    wanted = f"{ROOT} {zlib.crc32(b''.join(file.read_bytes() for file in requirements))}"
    stamp = VENV / f"installed-{extra}"
    if stamp.is_file() and stamp.read_text("utf-8") == wanted:
        return
    if not PYTHON.exists():
        if not (3, 11) <= sys.version_info[:2] <= (3, 14):
            sys.exit("Python 3.11 to 3.14 is needed. Name one in the environment variable PYTHON.")
        if subprocess.call([sys.executable, "-m", "venv", VENV]):
            shutil.rmtree(VENV, ignore_errors=True)
            sys.exit(1)
    print("Installing into .venv. The first time, this takes a few minutes.", file=sys.stderr)
    pip: list[str | Path] = [
        PYTHON,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--disable-pip-version-check",
    ]
    packages = ["--constraint", "constraints.txt", "--editable", f".[{extra}]"]
    subprocess.run([*pip, *packages], cwd=ROOT, stdout=sys.stderr, check=True)
    stamp.write_text(wanted, "utf-8")


def train(*overrides: str) -> None:
    install()
    command = [str(PYTHON), "-m", "textclf_torch.train", *overrides]
    if os.name == "posix":
        os.execv(PYTHON, command)  # The command then gets signals, such as Ctrl-C, itself.
    subprocess.run(command, check=True)


def test(*arguments: str) -> None:
    """Run every check. With --quick first, leave out types, layers and the tests marked slow."""
    install("test")
    os.chdir(ROOT)
    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    # Two test processes share the cores, so neither's idle threads may spin.
    os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")
    # Hundreds of tests start a process, which would compile the package anew if it had no bytecode.
    steps = [["python", "-m", "compileall", "-q", "textclf_torch"]]
    steps += [["ruff", "check", "."], ["ruff", "format", "--check", "."]]
    if arguments[:1] != ("--quick",):
        steps += [["mypy"], ["lint-imports"]]
    steps.append(["pytest", "--numprocesses", "2", "--dist", "loadfile", *arguments])
    for program, *rest in steps:
        subprocess.run([PROGRAMS / program, *rest], check=True)


if __name__ == "__main__":
    tasks = {"install": install, "train": train, "test": test}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    try:
        tasks[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)
