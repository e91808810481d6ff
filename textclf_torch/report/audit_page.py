"""Write the HTML report of an audit."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from textclf_torch.report import charts
from textclf_torch.report.rendering import write_page


def write_audit_report(path: str | PathLike[str], audit: Mapping[str, Any]) -> None:
    """Write an audit's report, from the content of its audit.json."""
    line = None
    if curve := audit["learning_curve"]:
        points = [(point["rows"], point["value"]) for point in curve["points"]]
        interval_ends = (point[end] for point in curve["points"] for end in ("low", "high"))
        line = charts.Line(charts.axis([0, points[-1][0]], 1), charts.axis(interval_ends), points)
    write_page(path, "audit", title="Data audit", audit=audit, line=line, notes=audit["notes"])
