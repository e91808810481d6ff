"""Format a table of results as LaTeX or Markdown, escaping every cell."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from textclf_torch._core.formatting import printable
from textclf_torch.evaluation.comparing.data_sets import DataSetTable

_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    # After the end of a row, [ and * would be arguments of \\.
    | {mark: f"{{{mark}}}" for mark in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "↓": r"$\downarrow$",
        "†": r"$^\dagger$",
        "‡": r"$^\ddagger$",
    }
)
_LIGATURE = re.compile(r"([-,'])(?=\1)")
# An underscore inside a word and the bracket that opens an interval need no escape.
_MARKDOWN = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|\[(?!\d\.\d+, \d\.\d+\]( [†‡])?$)")


class PaperTable(NamedTuple):
    """`bold` indexes the bold rows. The first `n_names` columns are names, the rest scores."""

    header: list[str]
    rows: list[list[str]]
    n_names: int
    caption: str
    bold: Sequence[int] = (0,)


def of_data_sets(table: DataSetTable) -> PaperTable:
    return PaperTable(table.header, table.rows, 1, f"{table.verdict} {table.caption}", ())


def latex(table: PaperTable) -> str:
    """Return a `table` environment, which needs the booktabs package."""

    def escaped(text: str) -> str:
        return _LIGATURE.sub(r"\1{}", printable(text).translate(_LATEX))

    def line(cells: list[str], form: str = "%s") -> str:
        return " & ".join(form % escaped(cell) for cell in cells) + r" \\"

    rows = (
        line(row, r"\textbf{%s}" if n in table.bold else "%s") for n, row in enumerate(table.rows)
    )
    lines = [r"% Needs \usepackage{booktabs}.", r"\begin{table}", r"\centering"]
    lines += [rf"\caption{{{escaped(table.caption)}}}"]
    # At this size, two settings and three scores fit the width of an article.
    lines += [r"\footnotesize", r"\setlength{\tabcolsep}{4pt}"]
    lines += [rf"\begin{{tabular}}{{{'l' * len(table.header)}}}", r"\toprule", line(table.header)]
    lines += [r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])


def markdown(table: PaperTable) -> str:
    def escaped(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", printable(text).strip())

    def line(cells: list[str], form: str = "%s") -> str:
        return f"| {' | '.join(cell and form % cell for cell in map(escaped, cells))} |"

    rows = (line(row, "**%s**" if n in table.bold else "%s") for n, row in enumerate(table.rows))
    lines = [line(table.header), line(["---"] * len(table.header))]
    return "\n".join([*lines, *rows, "", escaped(table.caption), ""])
