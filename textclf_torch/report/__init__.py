"""Reports: one HTML file that opens offline, and the confusion image for TensorBoard."""

from textclf_torch.report.image import confusion_image
from textclf_torch.report.pages import write_comparison_report, write_run_report
from textclf_torch.report.records import Mistake, RunReport

__all__ = ["Mistake", "RunReport", "confusion_image", "write_comparison_report", "write_run_report"]
