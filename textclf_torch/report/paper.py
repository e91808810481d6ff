"""Write a table of results as LaTeX or Markdown for a paper, with every cell escaped."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from textclf_torch._core.formatting import printable
from textclf_torch.evaluation.comparing.results import DataSetTable

_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    # At the start of a row, LaTeX would read [ or * as an argument of the \\ before it.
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
# LaTeX would join a doubled hyphen, comma or apostrophe into one dash or quotation mark.
_LIGATURE = re.compile(r"([-,'])(?=\1)")
# The characters to escape in Markdown.
# An underscore inside a word and the bracket that opens an interval need no escape.
_MARKDOWN = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|\[(?!\d\.\d+, \d\.\d+\]( [†‡])?$)")


class PaperTable(NamedTuple):
    """A table of text for a paper, whose first `n_names` columns are names and the rest scores.

    `bold` has the indices of the rows to print in bold.
    """

    header: list[str]
    rows: list[list[str]]
    n_names: int
    caption: str
    bold: Sequence[int] = (0,)


def of_data_sets(table: DataSetTable) -> PaperTable:
    """Return the table of each system's score on each data set, captioned with the verdict."""
    return PaperTable(table.header, table.rows, 1, f"{table.verdict} {table.caption}", ())


def latex(table: PaperTable) -> str:
    """Return the table as a LaTeX `table` environment, which needs the booktabs package."""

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
    """Return the table in Markdown, with its caption as a paragraph below."""

    def escaped(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", printable(text).strip())

    def line(cells: list[str], form: str = "%s") -> str:
        texts = (form % text if text else "" for text in map(escaped, cells))
        return f"| {' | '.join(texts)} |"

    rows = (line(row, "**%s**" if n in table.bold else "%s") for n, row in enumerate(table.rows))
    lines = [line(table.header), line(["---"] * len(table.header))]
    return "\n".join([*lines, *rows, "", escaped(table.caption), ""])
