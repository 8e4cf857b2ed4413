"""Judge the uncertainty in inference data from any sampler.

Functions take inference data of either ArviZ generation, xarray objects, or plain arrays laid out
(chain, draw, ...), and honour the `chain_weight` coordinate of a mixture's chains.
"""

from ._conflict.check import ConflictCheck
from ._conflict.divergence import divergence, divergence_conflict
from ._conflict.prior_predictive import prior_conflict
from ._conformal import Conformal, conformal
from ._convergence import convergence
from ._credal.bounds import credal_decision, credal_expectation
from ._credal.comparison import compare_priors
from ._credal.credal_set import CredalSet
from ._credal.entropy import credal_entropy
from ._credal.labels import credal_label_set
from ._credal.union import ihdr
from ._gaussian import Gaussian
from ._hdr.dispatch import hdr, label_set
from ._hdr.regions import HDR, LabelSet
from ._layers import layer_summary
from ._metrics import classification_metrics, regression_metrics, reliability
from ._ood import Threshold, ood_auc, ood_report, ood_threshold, risk_coverage
from ._plots.conflict import plot_bands, plot_conflict, plot_ihdr, plot_layer_variance, plot_priors
from ._plots.uncertainty import plot_entropy, plot_radial_profile, plot_reliability, plot_roc
from ._typicality import radial_profile, typicality
from ._uncertainty import entropy, novelty, variance

__all__ = [
    "HDR",
    "ConflictCheck",
    "Conformal",
    "CredalSet",
    "Gaussian",
    "LabelSet",
    "Threshold",
    "classification_metrics",
    "compare_priors",
    "conformal",
    "convergence",
    "credal_decision",
    "credal_entropy",
    "credal_expectation",
    "credal_label_set",
    "divergence",
    "divergence_conflict",
    "entropy",
    "hdr",
    "ihdr",
    "label_set",
    "layer_summary",
    "novelty",
    "ood_auc",
    "ood_report",
    "ood_threshold",
    "plot_bands",
    "plot_conflict",
    "plot_entropy",
    "plot_ihdr",
    "plot_layer_variance",
    "plot_priors",
    "plot_radial_profile",
    "plot_reliability",
    "plot_roc",
    "prior_conflict",
    "radial_profile",
    "regression_metrics",
    "reliability",
    "risk_coverage",
    "typicality",
    "variance",
]
