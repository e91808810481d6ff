"""Fill an HTML template, and finish the page with links to its sections.

Jinja's autoescape keeps users' text from becoming markup. So every "<" in a filled page starts one
of the templates' own tags, and the finishing steps can safely use regular expressions.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.formatting import count_of, display_width, printable, shorten
from textclf_torch.evaluation import formatting, sections
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.report import charts

if TYPE_CHECKING:
    import jinja2

_ROW_NUMBERS = (
    "Rows are numbered as a spreadsheet shows them: the header is row 1, and a text of several "
    "lines is one row. In JSON Lines or plain text, a row is a line."
)
_EMPTY_NAV = "<nav></nav>"
_HEADING = re.compile(r"<h2[^>]*>(.*?)</h2>", re.DOTALL)
_TAG = re.compile(r"<[^>]*>")
# Group 2 is a long run of text with no space. The other alternatives skip what cannot hold a <wbr>.
_LONG_NAME = re.compile(r"<(svg|head)\b.*?</\1>|<[^>]*>|([^\s<]{17,})", re.DOTALL)
# The places where such a run may wrap: after "_" or "/", and after "." or "," between two letters.
_JOINT = re.compile(r"(?<=[_/])(?=[^_/])|(?<=[^\W\d][.,])(?=[^\W\d])")


def write_page(path: str | PathLike[str], template: str, **context: Any) -> None:
    """Fill templates/TEMPLATE.html with the variables in `context`, and write the page."""
    page = _environment().get_template(f"{template}.html").render(context)
    page = _with_word_breaks(_with_section_links(page))
    Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")


def _with_section_links(page: str) -> str:
    """Fill the page's empty <nav> with a link to each <h2>, if there are several."""
    links: list[str] = []

    def anchored(heading: re.Match[str]) -> str:
        anchor = f"section-{len(links) + 1}"
        links.append(f'<a href="#{anchor}">{_TAG.sub("", heading[1])}</a>')
        return f'<div class="anchor" id="{anchor}"></div>{heading[0]}'

    linked = _HEADING.sub(anchored, page)
    if len(links) < 2:
        return page.replace(_EMPTY_NAV, "")
    return linked.replace(_EMPTY_NAV, f'<nav aria-label="Sections">{" ".join(links)}</nav>')


def _with_word_breaks(page: str) -> str:
    """Let a long name wrap after an underscore, a slash or a dot, as it would at a space."""
    return _LONG_NAME.sub(
        lambda match: _JOINT.sub("<wbr>", match[2]) if match[2] else match[0], page
    )


def is_fractional(value: Any) -> bool:
    """Return whether a value is a number of a floating-point type, such as a score."""
    return isinstance(value, Real) and not isinstance(value, Integral)


def cell_text(value: Any) -> str:
    """Write any value, such as a number, a label or a list of labels, as the text of a cell."""
    if value is None:
        return ""
    if isinstance(value, str) and value.isprintable():
        return value
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{value:,}"
    if is_fractional(value):
        return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 1000 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {cell_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(cell_text, value)) or "(none)"
    return printable(str(value))


def _axis_for(bars: sections.Bars) -> charts.Axis:
    """Return the axis of a table's column of bars: one that fits them, or one from 0 to 1."""
    if bars.style != "plot":
        return charts.UNIT
    values = [bars.reference]
    for score in *bars.cells, *bars.also_fit:
        values += [score.value, *(score.interval or ())]
    return charts.axis((value for value in values if value is not None), 0.01)


@cache
def _environment() -> "jinja2.Environment":
    """Return the Jinja environment. Compiling templates is slow, so it keeps them on disk."""
    import jinja2

    class Cache(jinja2.FileSystemBytecodeCache):
        def dump_bytecode(self, bucket: Any) -> None:
            with suppress(OSError):  # As with Python's own cache, the folder may be read-only.
                Path(self.directory).mkdir(exist_ok=True)
                super().dump_bytecode(bucket)

    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder / "templates"),
        bytecode_cache=Cache(str(folder / "__pycache__"), f"%s.jinja-{jinja2.__version__}"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        cell=cell_text,
        score=lambda value: sections.Score(value).number,
        score_title=formatting.score_title,
        interval=formatting.interval_text,
        p=formatting.p_number,
        points=formatting.points_text,
        shorten=shorten,
        file_name=lambda file: printable("/".join(Path(file).parts[-2:])),
        columns=display_width,
        count_of=count_of,
        kind=lambda part: type(part).__name__,
    )
    environment.globals.update(
        UNIT=charts.UNIT,
        Line=charts.Line,
        axis=charts.axis,
        axis_for=_axis_for,
        metrics=METRICS,
        ROW_NUMBERS=_ROW_NUMBERS,
    )
    return environment
