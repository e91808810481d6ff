"""Reports: one HTML file that opens offline, and the confusion image for TensorBoard."""

from textclf_torch.report.pages import write_run_report
from textclf_torch.report.records import RunReport

__all__ = ["RunReport", "write_run_report"]
