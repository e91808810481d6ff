"""The 20 Newsgroups case study: model A (L2, words) against model B (L1, words and bigrams).

    python scripts/case_study.py 20news-bydate.tar.gz OUTPUT_FOLDER

Prints the class counts, the two models' table and their comparison. OUTPUT_FOLDER gets a run
folder for each model, whose report has its confusion matrix, and report.html, which plots the
two models' intervals and that of their difference.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from textclf_torch._core.formatting import warn
from textclf_torch.cli.composition import invocation_of
from textclf_torch.cli.entry import collect_garbage_less_often
from textclf_torch.cli.messages import command_messages
from textclf_torch.evaluation import comparison_summary
from textclf_torch.evaluation.formatting import score_title
from textclf_torch.evaluation.sections import table_lines
from textclf_torch.runs.comparison import compare
from textclf_torch.runs.messages import USER_ERRORS, describe_error
from textclf_torch.runs.rows.dataset import Dataset, Workspace
from textclf_torch.runs.run_folder import refuse_used
from textclf_torch.runs.training.command import run_training, training_config

SCORES = ("accuracy", "macro_precision", "macro_recall", "macro_f1", "macro_fbeta")


def class_counts(dataset: Dataset) -> list[list[str]]:
    parts = [Counter(map(str, part.labels)) for part in (dataset.train, dataset.test) if part]
    rows = [[name, *(f"{counts[name]:,}" for counts in parts)] for name in sorted(parts[0])]
    return [["class", "train", "test"], *rows]


def column(metrics: dict) -> dict[str, str]:
    test, cells = metrics["test"], {}
    for key in SCORES:
        low, high = test["intervals"][key]
        cells[score_title(key, test["beta"])] = f"{test[key]:.3f} [{low:.3f}, {high:.3f}]"
    return cells | {
        "features": f"{metrics['data']['features']:,}",
        "non-zero weights": f"{metrics['fit']['nonzero_weights']:,}",
        "objective": f"{metrics['fit']['objective']:.5f}",
    }


def case_study(archive: str, folder: Path, workspace: Workspace) -> None:
    refuse_used(folder)
    shared = [f"data.archive={archive}", "report.tensorboard=false"]
    configs = {}
    for name in "AB":
        invocation = invocation_of("train", [f"experiment=newsgroups_{name.lower()}", *shared])
        configs[folder / name] = training_config(invocation.settings())
    with command_messages("train"):
        first = configs[folder / "A"]
        counts = class_counts(workspace.dataset(first.data, first.reading, {}))
        runs = (
            run_training(config, place, workspace, show_warnings=False)
            for place, config in configs.items()
        )
        results = [run.metrics for run in runs if run]
        for note in (note for metrics in results for note in metrics["warnings"]):
            warn(note)
    a, b = map(column, results)
    table = [["", "model A", "model B"], *([name, a[name], b[name]] for name in a)]
    print(*table_lines(counts), "", *table_lines(table), "", sep="\n")
    comparison = compare(list(configs), folder)
    print(f"{comparison_summary(comparison)}\n\nReport: {folder / 'report.html'}")
    print(*(f"Model {place.name}: {place / 'report.html'}" for place in configs), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("archive", help="a copy of 20news-bydate.tar.gz")
    parser.add_argument("output", type=Path, help="a folder that holds no earlier run")
    arguments = parser.parse_args()
    collect_garbage_less_often()
    try:
        case_study(arguments.archive, arguments.output.expanduser(), Workspace())
    except USER_ERRORS as error:
        sys.exit(f"Error: {describe_error(error)}")
