"""`model=auto`: a blend of linear models, chosen on out-of-fold scores. See docs/accuracy.md."""

from textclf_torch.auto.features import features_for, without_unused
from textclf_torch.auto.search import Search

__all__ = ["Search", "features_for", "without_unused"]
