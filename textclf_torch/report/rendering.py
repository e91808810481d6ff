"""Fill the HTML templates. Autoescape keeps users' text from becoming markup."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of, display_width, printable, shorten
from textclf_torch.evaluation import formatting
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.report import charts
from textclf_torch.report.navigation import with_section_links, with_word_breaks


def is_fractional(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, Integral)


def _cell(value: Any) -> str:
    """Format any value for a table cell or the list of facts."""
    if value is None or (isinstance(value, str) and value.isprintable()):
        return value or ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{value:,}"
    if is_fractional(value):
        return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 1000 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_cell(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_cell, value)) or "(none)"
    return printable(str(value))


def write_page(path: str | PathLike[str], template: str, **context: Any) -> None:
    page = _environment().get_template(f"{template}.html").render(context)
    page = with_word_breaks(with_section_links(page))
    Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")


@cache
def _environment() -> Any:
    """Return the Jinja environment. Compiling takes longer than rendering, so it is cached."""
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
        cell=_cell,
        score=lambda value: "–" if value is None else f"{value:.3f}",
        score_title=formatting.score_title,
        interval=formatting.interval_text,
        p=formatting.p_number,
        shorten=shorten,
        file_name=lambda file: printable("/".join(Path(file).parts[-2:])),
        columns=display_width,
        count_of=count_of,
    )
    environment.globals.update(
        UNIT=charts.UNIT, Line=charts.Line, axis=charts.axis, metrics=METRICS
    )
    return environment
