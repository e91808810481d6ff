"""Reports: one HTML file that opens offline, and the confusion image for TensorBoard."""

from textclf_torch.report.records import RunReport
from textclf_torch.report.run_page import write_run_report

__all__ = ["RunReport", "write_run_report"]
