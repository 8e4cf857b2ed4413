"""Judge the uncertainty in inference data from any sampler."""

from ._ood import ood_auc, ood_report, ood_threshold, risk_coverage
from ._uncertainty import entropy, variance

__all__ = ["entropy", "ood_auc", "ood_report", "ood_threshold", "risk_coverage", "variance"]
