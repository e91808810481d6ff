"""`Shares`, the result of the shares command, and its wording for the terminal and the report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import ResultTable, count_of
from textclf_torch.evaluation.formatting import p_text
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.evaluation.sections import (
    Bars,
    Column,
    Medium,
    Paragraph,
    Part,
    Score,
    Section,
    Sentences,
    TextTable,
    as_text,
)
from textclf_torch.evaluation.shares import CAUTION
from textclf_torch.runs import run_folder
from textclf_torch.runs.messages import respell_settings

Record = dict[str, Any]
# The most labels that get a table by value, and the most rows of a table, in each medium.
_MOST_TABLES = {Medium.TERMINAL: 3, Medium.REPORT: 20}
_MOST_ROWS = {Medium.TERMINAL: 20, Medium.REPORT: 1000}
_MOST_DIFFERENCES = 10


@dataclass(frozen=True, repr=False)
class Shares(ResultTable):
    """Each class's share of a corpus. `to_frame` gives the table that is in shares.csv.

    Attributes
    ----------
    folder
        The folder that the command wrote.
    findings
        The content of shares.json.
    """

    folder: Path
    findings: Record

    @property
    def shares(self) -> dict[str, Record]:
        """Each label's `estimate` and `interval`. The interval is None without labelled rows."""
        return dict(self.findings["shares"])

    def to_dict(self) -> Record:
        """Return the content of shares.json."""
        return self.findings

    def records(self) -> list[Record]:
        """Return a row for each label, for the whole corpus and then for each value of `by`."""
        by = self.findings["by"]
        rows = []
        for value, part in [(None, self.findings), *(by["values"].items() if by else ())]:
            for label, share in part["shares"].items():
                low, high = share["interval"] or (None, None)
                row = {"value": value} if by else {}
                row |= {"label": label, "estimate": share["estimate"], "low": low, "high": high}
                sizes = {"rows": part["rows"], "labelled_rows": part["labelled_rows"]}
                rows.append(row | {"counted": share["counted"]} | sizes)
        return rows

    def summary(self) -> str:
        """Return the text that the command prints."""
        text = as_text(self.sections(Medium.TERMINAL))
        return f"{text}\n\nReport: {self.folder / run_folder.REPORT}"

    __repr__ = summary

    def _footnotes(self) -> list[str]:
        return [self._basis(), self._next_step()]

    def sections(self, medium: Medium) -> list[Section]:
        findings = self.findings
        ranked = sorted(self.shares.items(), key=lambda item: -item[1]["estimate"])
        overall: list[Part] = [Paragraph(self._basis()), self._table("label", dict(ranked), medium)]
        sections = [Section("Shares", [*overall, Paragraph(self._next_step())])]
        if not (by := findings["by"]):
            return sections
        # The shares of two exclusive classes say the same thing, so only the rarer is shown.
        labels = [label for label, _ in ranked]
        if len(labels) == 2 and not findings["multilabel"]:
            labels = labels[1:]
        parts: list[Part] = []
        for label in labels[: _MOST_TABLES[medium]]:
            shares = {
                value: part["shares"][label] | {"rows": part["rows"], "n": part["labelled_rows"]}
                for value, part in by["values"].items()
            }
            heading = f"The share of {medium.quote(label)} for each {medium.quote(by['column'])}"
            parts.append(self._table(by["column"], shares, medium, heading))
        if len(labels) > _MOST_TABLES[medium]:
            parts.append(Paragraph(f"{run_folder.SHARES_TABLE} has all {len(labels):,} labels."))
        sections.append(Section(f"By {by['column']}", parts))
        return [*sections, Section("Differences", self._differences(medium))]

    def _basis(self) -> str:
        findings = self.findings
        corpus = f"The corpus has {count_of(findings['rows'], 'text')}."
        if not findings["labelled_rows"]:
            return f"{corpus} {CAUTION}"
        return (
            f"{corpus} Your {count_of(findings['labelled_rows'], 'labelled row')} correct the "
            "model's figures. Each interval holds the true share with "
            f"{findings['confidence']:.0%} "
            'confidence, however poor the model is. Report the column "share". "Counted" is the '
            "uncorrected share of the model's answers."
        )

    def _next_step(self) -> str:
        findings, sample = self.findings, self.folder / run_folder.SHARES_SAMPLE
        if not findings["sample_rows"]:
            return "Every row is labelled, so the shares are exact."
        rows = count_of(findings["sample_rows"], "random row")
        if not findings["labelled_rows"]:
            step = respell_settings("`labelled=FILE`")
            return (
                f'To get shares that you can trust, fill in the column "label" for the {rows} in '
                f"{sample}. Then run this command again into a new folder, with that file as "
                f"{step}."
            )
        step = respell_settings("`labelled=[FILE,FILE,...]`")
        return (
            f"About {count_of(findings['labels_to_halve'], 'more label')} would halve the "
            f"intervals. {sample} has {rows} to label next. Then list it after all the files that "
            f"you have labelled so far, as in {step}."
        )

    def _table(
        self, title: str, shares: dict[str, Record], medium: Medium, heading: str = ""
    ) -> TextTable:
        names = list(shares)[: _MOST_ROWS[medium]]
        rows = [shares[name] for name in names]
        scores = [
            Score(row["estimate"], Interval(*row["interval"]) if row["interval"] else None)
            for row in rows
        ]
        columns: list[Column | Bars] = [
            Column(title, names, "name"),
            Column("share", [f"{row['estimate']:.1%}" for row in rows], "main"),
        ]
        if self.findings["labelled_rows"]:
            columns.append(Column("interval", [_range(row["interval"]) for row in rows], "soft"))
            columns.append(Column("counted", [f"{row['counted']:.1%}" for row in rows], "soft"))
        columns.append(Bars(scores, "plot", also_fit=[Score(0.0)]))
        if heading:
            columns.append(Column("texts", [f"{row['rows']:,}" for row in rows], "soft"))
            if self.findings["labelled_rows"]:
                columns.append(Column("labelled", [f"{row['n']:,}" for row in rows], "soft"))
        notes = []
        if self.findings["labelled_rows"] and not all(row["interval"] for row in rows):
            notes.append("A share with no labelled row only counts answers, and can be far off.")
        if len(names) < len(shares):
            notes.append(f"{run_folder.SHARES_TABLE} has all {len(shares):,} rows of this table.")
        return TextTable(columns, " ".join(notes), heading)

    def _differences(self, medium: Medium) -> list[Part]:
        tests = self.findings["differences"]
        if not tests:
            return []
        clear = [test for test in tests if test["significant"]]
        only_one_pair = len({(test["first"], test["second"]) for test in tests}) == 1
        shown = sorted(tests if only_one_pair else clear, key=lambda test: test["p_value"])
        sentences = []
        for test in shown[:_MOST_DIFFERENCES]:
            low, high = (f"{100 * bound:+.1f}" for bound in test["interval"])
            verdict = "This is more than chance" if test["significant"] else "This could be chance"
            sentences.append(
                f"The share of {medium.quote(test['label'])} in {medium.quote(test['first'])} "
                f"minus that in {medium.quote(test['second'])} is {100 * test['difference']:+.1f} "
                f"points ({low} to {high}). {verdict} ({p_text(test['p_value'])})."
            )
        summary = (
            f"Of {count_of(len(tests), 'difference')} tested, {len(clear):,} "
            f"{'is' if len(clear) == 1 else 'are'} larger than chance would explain."
        )
        if len(tests) > 1:
            summary += " The p-values and intervals allow for that many tests (Bonferroni)."
        if len(shown) > _MOST_DIFFERENCES:
            summary += f" These are the clearest {_MOST_DIFFERENCES}, and shares.json has them all."
        if not only_one_pair:
            summary += respell_settings(
                " A test of one pair, with `between=[A,B]`, is more sensitive."
            )
        return [Paragraph(summary), Sentences(sentences)]


def _range(interval: list[float] | None) -> str:
    return "" if interval is None else f"{interval[0]:.1%} to {interval[1]:.1%}"
