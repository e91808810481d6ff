"""HTML reports that open offline, tables for papers, and the confusion image for TensorBoard."""

from textclf_torch.report.run_page import RunReport, write_run_report

__all__ = ["RunReport", "write_run_report"]
