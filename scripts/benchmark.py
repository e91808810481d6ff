"""Time textclf_torch beside scikit-learn, LIBLINEAR and fastText, and print a Markdown table.

    pip install -e '.[bench]'
    python scripts/benchmark.py DATA_FOLDER [NAME ...] [--device cuda] [--megabytes 500]

docs/methods/performance.md describes the data folder and the method.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from speed import (
    auditing,
    commands,
    conjugate,
    corpus,
    counting,
    deploying,
    encoding,
    own_loop,
    pipelines,
    plain_loop,
    processes,
    products,
    solvers,
)
from speed.bench import HEADER, Bench, Rows

from textclf_torch.runs.messages import USER_ERRORS, describe_error

PARTS: dict[str, Callable[[Bench], Rows]] = {
    "words": counting.words,
    "bigrams": counting.bigrams,
    "characters": counting.characters,
    "softmax": solvers.softmax,
    "l1": solvers.l1,
    "ovr": solvers.one_vs_rest,
    "binary": solvers.binary,
    "cg": conjugate.conjugate_gradients,
    "minibatch": solvers.minibatch,
    "plain_loop": plain_loop.plain_loop,
    "busy": plain_loop.busy,
    "encoding": encoding.encoding,
    "hidden_layer": own_loop.hidden_layer,
    "fasttext": pipelines.fasttext,
    "autotune": pipelines.autotune,
    "one_text": pipelines.one_text,
    "bootstrap": pipelines.bootstrap,
    "commands": commands.commands,
    "corpus": corpus.corpus,
    "audit": auditing.audit,
    "audit_growth": auditing.growth,
    "export": deploying.export,
    "server": deploying.server,
    "case_study": processes.case_study,
    "memory": processes.memory,
    "growth": processes.growth,
    "start": processes.start,
    "compile": processes.compilation,
    "products": products.products,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="holds a folder for each data set")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", default="cpu", help="where our models train: cpu or cuda[:N]")
    parser.add_argument(
        "--megabytes",
        type=float,
        default=corpus.MEGABYTES,
        help="the size of the text in the part corpus",
    )
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in PARTS]:
        parser.error(f"there is no part named {unknown[0]}. Choose from {', '.join(PARTS)}.")
    if not arguments.data.is_dir():
        parser.error(
            f"{arguments.data} is not a folder. docs/methods/performance.md says what it holds."
        )
    # Both sides are stopped early on purpose, and then judged by objective or accuracy.
    warnings.filterwarnings("ignore", ".*converge")
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    bench = Bench(arguments.data, arguments.device)
    print(bench.describe(), HEADER, sep="\n\n")
    parts = PARTS | {"corpus": partial(corpus.corpus, megabytes=arguments.megabytes)}
    for name in arguments.names or PARTS:
        for row in parts[name](bench):
            print(row, flush=True)


if __name__ == "__main__":
    try:
        main()
    except USER_ERRORS as error:
        sys.exit(f"Error: {describe_error(error)}")
