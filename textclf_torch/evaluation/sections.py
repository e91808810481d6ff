"""Building blocks for showing results, and their rendering as terminal text and as Markdown.

Each result is written once, as a `Section` of facts, paragraphs and tables. `as_text` renders
sections for the terminal and `as_markdown` for the model card. The macros in
report/templates/parts.html render the same sections as HTML.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, NamedTuple

from textclf_torch._core.formatting import display_width, printable, shorten
from textclf_torch.evaluation.formatting import interval_text
from textclf_torch.evaluation.intervals import Interval

_FACT_NAME_WIDTH = 19


class Medium(Enum):
    """Where sections will be shown, which decides their detail and how users' names are quoted.

    The Markdown renderer escapes nothing. So any label or column name that can appear on a model's
    card must first pass through `quote` or `cell`.
    """

    TERMINAL = "terminal"
    REPORT = "report"
    CARD = "card"

    def quote(self, name: str) -> str:
        """Return a user's label or column name, quoted for use inside a sentence."""
        if self is Medium.CARD:
            return code_span(name)
        return f'"{shorten(name, 40 if self is Medium.TERMINAL else 100)}"'

    def cell(self, name: str) -> str:
        """Return a user's label or column name, for use as a whole cell of a table."""
        return code_span(name) if self is Medium.CARD else name


def code_span(text: str) -> str:
    """Put text in a Markdown code span, where it cannot be read as markup or as a link."""
    text = shorten(text, 100)
    if not text.strip():
        return "(empty)"
    longest_backticks = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_backticks + 1)
    # Markdown strips one space from each end, which protects a backtick or a space at the ends.
    if text != text.strip("` "):
        text = f" {text} "
    return f"{fence}{text}{fence}"


class Score(NamedTuple):
    """A score and its confidence interval. `value` is None if the score is undefined."""

    value: float | None
    interval: Interval | None = None

    @property
    def number(self) -> str:
        """The score without its interval, as in "0.258"."""
        return "–" if self.value is None else f"{self.value:.3f}"

    def __str__(self) -> str:
        return f"{self.number} {interval_text(self.interval)}".rstrip()


class Fact(NamedTuple):
    """One named line of a summary, such as "Rows: 240 train, 60 test"."""

    name: str
    text: str


@dataclass(frozen=True)
class Facts:
    """A list of named lines, which the terminal aligns and the card shows as bullets."""

    facts: Sequence[Fact]


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Sentences:
    """A list of separate statements, such as warnings, with one on each line."""

    sentences: Sequence[str]


@dataclass(frozen=True)
class Definitions:
    """Sentences that explain the terms in the table before them. The report shows them smaller."""

    sentences: Sequence[str]


class Step(NamedTuple):
    """Something for the user to do, and the command line that does it, if there is one."""

    text: str
    command: str = ""


@dataclass(frozen=True)
class Steps:
    """A numbered list of things to do. The terminal shows `heading` above it."""

    steps: Sequence[Step]
    heading: str = ""


class Tile(NamedTuple):
    """A number that the report shows in large type, between its `title` and a line of `detail`.

    `comment` explains the number. `is_result` is false for a number that only gives context.
    """

    title: str
    number: str
    detail: str = ""
    comment: str = ""
    is_result: bool = True


@dataclass(frozen=True)
class Tiles:
    """A row of large numbers. Only the HTML report can show this part."""

    tiles: Sequence[Tile]


@dataclass(frozen=True)
class Column:
    """A table's column. `style` is the CSS class of its cells in the report.

    A `Score` cell is shown with its interval in Markdown, with the interval as a tooltip in HTML,
    and without the interval in the terminal.
    """

    title: str
    cells: Sequence[str | Score]
    style: Literal["", "name", "main", "soft", "wrong"] = ""


@dataclass(frozen=True)
class Bars:
    """A table's column that draws each score as a bar. Text and Markdown leave this column out.

    The `style` "plot" draws each score and its interval, with a vertical line at `reference`. Its
    axis spans `cells` and `also_fit`, so that several tables can share one axis. The style "mini"
    draws the same on an axis from 0 to 1, and "share" fills a bar up to the score.
    """

    cells: Sequence[Score]
    style: Literal["plot", "mini", "share"]
    reference: float | None = None
    also_fit: Sequence[Score] = ()


@dataclass(frozen=True)
class TextTable:
    """Columns of equal length, with an optional `heading` and a `caption` that explains them."""

    columns: Sequence[Column | Bars]
    caption: str = ""
    heading: str = ""

    @property
    def n_rows(self) -> int:
        return len(self.columns[0].cells)

    def with_caption(self, *sentences: str) -> "TextTable":
        """Return the table with more sentences at the end of its caption."""
        return replace(self, caption=" ".join([self.caption, *sentences]).strip())


Part = Facts | Paragraph | Sentences | Definitions | Steps | Tiles | TextTable


class Section(NamedTuple):
    """Parts under one title. A section with no parts is not shown."""

    title: str
    parts: Sequence[Part] = ()


def as_text(sections: Iterable[Section]) -> str:
    """Render sections for the terminal, with a blank line between parts and without titles."""
    blocks = (_text_lines(part) for section in sections for part in section.parts)
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def fact_line(fact: Fact) -> str:
    """Write a fact for the terminal, with its name padded so that all facts line up."""
    return printable(f"{fact.name + ':':<{_FACT_NAME_WIDTH}}{fact.text}")


def table_lines(rows: list[list[str]], first_width: int = 40) -> list[str]:
    """Lay out rows of cells as lines for the terminal, allowing for double-width characters.

    The first column is left-aligned and cut to `first_width`. The others are right-aligned.
    """
    rows = [[shorten(row[0], first_width), *row[1:]] for row in rows]
    widths = [max(map(display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [
            " " * (width - display_width(cell)) for cell, width in zip(row, widths, strict=True)
        ]
        cells = [gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True)]
        lines.append("  ".join(["", row[0] + gaps[0], *cells]).rstrip())
    return lines


def _text_lines(part: Part) -> list[str]:
    match part:
        case Facts(facts):
            return [fact_line(fact) for fact in facts]
        case Paragraph(text):
            return [printable(text)]
        case Sentences(sentences) | Definitions(sentences):
            return [printable(sentence) for sentence in sentences]
        case Steps(steps, heading):
            lines = [heading] if steps and heading else []
            for number, step in enumerate(steps, start=1):
                lines.append(f"  {number}. {printable(step.text)}")
                if step.command:
                    lines.append(f"       {printable(step.command)}")
            return lines
        case TextTable():
            return _text_table(part)
        case Tiles():
            return []


def _text_table(table: TextTable) -> list[str]:
    lines = [printable(table.heading), ""] if table.heading else []
    rows = [
        [cell.number if isinstance(cell, Score) else cell for cell in row]
        for row in _header_and_rows(table)
    ]
    lines += table_lines(rows)
    if table.caption:
        lines.append(f"  {printable(table.caption)}")
    return lines


def as_markdown(section: Section) -> str:
    """Render a section under its title, or return "" if the section has nothing to show."""
    blocks = [block for part in section.parts if (block := _markdown_block(part))]
    if not blocks:
        return ""
    return "\n\n".join([f"## {section.title}", *blocks, ""])


def _markdown_block(part: Part) -> str:
    match part:
        case Facts(facts):
            return "\n".join(f"- {fact.name}: {fact.text}" for fact in facts)
        case Paragraph(text):
            return text
        case Sentences(sentences):
            return "\n".join(f"- {sentence}" for sentence in sentences)
        case Definitions(sentences):
            return " ".join(sentences)
        case TextTable():
            return _markdown_table(part)
        case Tiles() | Steps():  # A model card has neither.
            return ""


def _markdown_table(table: TextTable) -> str:
    header, *rows = _header_and_rows(table)
    lines = []
    for row in [header, ["---"] * len(header), *rows]:
        # A vertical bar ends a cell even inside a code span, unless it is escaped.
        cells = (str(cell).replace("|", r"\|") for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n\n".join(filter(None, [table.heading, table.caption, "\n".join(lines)]))


def _header_and_rows(table: TextTable) -> list[Sequence[str | Score]]:
    columns = [column for column in table.columns if isinstance(column, Column)]
    rows = zip(*(column.cells for column in columns), strict=True)
    return [[column.title for column in columns], *rows]
