"""One seed of one backbone: its net, and the images that it learns from and is tested on."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import CNN, GaussianPrior, NetModel, ResNet18, as_model
from pp_bounded.models._net.data import BATCH_SIZE
from pp_bounded.models._pipeline.training import SGD

from .plan import CLOTHES, KNOWN_CLASSES, TRAINING_DIGITS, Budget

NETS: dict[str, Callable[..., Any]] = {
    "cnn": CNN,
    CLOTHES: lambda key: CNN(KNOWN_CLASSES, key=key),
    "resnet18": ResNet18,
}


class Sources(NamedTuple):
    """MNIST's training set, and Fashion-MNIST's test set. The search has no clothes."""

    digits: LabeledImages
    clothes: Any


class Replicate(NamedTuple):
    backbone: str
    budget: Budget
    seed: int

    @property
    def model(self) -> NetModel:
        return model_of(self.backbone)

    @property
    def optimizer(self) -> Any:
        return self.budget.sgd_rate and SGD(self.budget.sgd_rate, momentum=0.9)

    @property
    def key(self) -> jax.Array:
        """The same for every method, so that the paper's chain and its controls see one noise."""
        return jax.random.fold_in(jax.random.key(self.seed), 2**31)

    @property
    def classes(self) -> np.ndarray:
        """Of the clothes, in this seed's order. The net knows the first ``KNOWN_CLASSES``."""
        return np.random.default_rng(self.seed).permutation(10)

    def training(self, sources: Sources) -> LabeledImages:
        return rows_of(self._known(sources), slice(self.budget.training_images))

    def validation(self, sources: Sources) -> LabeledImages:
        start = self.budget.training_images if self.backbone == CLOTHES else TRAINING_DIGITS
        return rows_of(self._known(sources), slice(start, start + self.budget.validation_images))

    def test_clothes(self, sources: Sources) -> LabeledImages:
        return rows_of(self._known(sources), slice(-self.budget.test_images, None))

    def _known(self, sources: Sources) -> LabeledImages:
        if self.backbone != CLOTHES:
            return sources.digits
        labels = np.argsort(self.classes).astype(np.int32)[sources.clothes.y]
        return rows_of(LabeledImages(sources.clothes.x, labels), labels < KNOWN_CLASSES)


def rows_of(images: LabeledImages, rows: Any) -> LabeledImages:
    return LabeledImages(images.x[rows], images.y[rows])


@cache
def model_of(backbone: str) -> NetModel:
    """One object for each backbone, so that every seed uses the same compiled programs."""
    net = NETS[backbone](key=jax.random.key(0))
    return as_model(net, prior=GaussianPrior(1.0), batch_size=BATCH_SIZE)
