"""The studies' images: MNIST and Fashion-MNIST, from a folder or from their public homes."""

import gzip
import hashlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_FOLDER_VARIABLE = "PP_BOUNDED_DATA"
# Above the largest file, so that a wrong one cannot fill the memory as it is decompressed.
_MAX_BYTES = 2**26


class LabeledImages(NamedTuple):
    """Images ``x``, float32 in [0, 1] of shape (n, height, width, 1), and int32 classes ``y``."""

    x: np.ndarray
    y: np.ndarray

    def _rows(self, chosen: Any) -> "LabeledImages":
        return LabeledImages(self.x[chosen], self.y[chosen])

    def __repr__(self) -> str:
        return (
            f"LabeledImages(x=<{self.x.dtype} {self.x.shape}>, y=<{self.y.dtype} {self.y.shape}>)"
        )


class _Source(NamedTuple):
    folder: str
    torchvision_folder: str
    url: str
    # Copies are gzipped in different ways, so these are SHA-256 of the decompressed bytes.
    checksums: Mapping[str, str]


_MNIST = _Source(
    "mnist",
    "MNIST/raw",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    {
        "train-images-idx3-ubyte": (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db"
        ),
        "train-labels-idx1-ubyte": (
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5"
        ),
        "t10k-images-idx3-ubyte": (
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7"
        ),
        "t10k-labels-idx1-ubyte": (
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2"
        ),
    },
)
_FASHION_MNIST = _Source(
    "fashion-mnist",
    "FashionMNIST/raw",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    {
        "t10k-images-idx3-ubyte": (
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"
        ),
        "t10k-labels-idx1-ubyte": (
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"
        ),
    },
)
_PREFIXES = {"train": "train", "test": "t10k"}


def scikit_image() -> Any:
    try:
        import skimage
    except ImportError as error:
        raise ImportError(
            "This study needs scikit-image. In a clone of pp_bounded: pip install '.[studies]'"
        ) from error
    return skimage


def load_mnist(
    split: str = "train", *, data_dir: str | os.PathLike[str] | None = None
) -> LabeledImages:
    """MNIST's handwritten digits (LeCun, Cortes and Burges, from NIST's data; CC BY-SA 3.0).

    Args:
        split: ``"train"`` (60,000 images) or ``"test"`` (10,000).
        data_dir: A folder with the IDX files under ``mnist/``; by default ``$PP_BOUNDED_DATA``.
            Without either, the files are downloaded once into the user's cache.
    """
    return _load(_MNIST, split, data_dir)


def load_fashion_mnist(
    split: str = "test", *, data_dir: str | os.PathLike[str] | None = None
) -> LabeledImages:
    """Fashion-MNIST's 10,000 test images (Xiao, Rasul and Vollgraf, Zalando SE; MIT).

    Args:
        split: Only ``"test"`` is offered.
        data_dir: A folder with the IDX files under ``fashion-mnist/``; by default
            ``$PP_BOUNDED_DATA``. Without either, they are downloaded once into the user's cache.
    """
    return _load(_FASHION_MNIST, split, data_dir)


def _load(source: _Source, split: str, data_dir: str | os.PathLike[str] | None) -> LabeledImages:
    offered = [k for k, v in _PREFIXES.items() if f"{v}-images-idx3-ubyte" in source.checksums]
    if split not in offered:
        raise ValueError(
            f"split must be {' or '.join(map(repr, offered))} for {source.folder}, not {split!r}. "
            "A folder goes in data_dir=."
        )
    if data_dir is None:
        data_dir = os.environ.get(_FOLDER_VARIABLE) or None
    images = _read(source, f"{_PREFIXES[split]}-images-idx3-ubyte", data_dir)
    labels = _read(source, f"{_PREFIXES[split]}-labels-idx1-ubyte", data_dir)
    x = np.divide(images[..., None], 255, dtype=np.float32)
    return LabeledImages(x, labels.astype("int32"))


def _read(source: _Source, name: str, data_dir: str | os.PathLike[str] | None) -> np.ndarray:
    """An IDX file of bytes: a magic number that ends in the rank, the shape, then the values."""
    path = _downloaded(source, name) if data_dir is None else _find(source, name, Path(data_dir))
    # Browsers and proxies decompress without renaming, so the content decides, not the suffix.
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if compressed else path.open("rb") as stream:
            content = stream.read(_MAX_BYTES)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        fault = f"is cut off or damaged ({error})"
    else:
        if (found := hashlib.sha256(content).hexdigest()) == source.checksums[name]:
            shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
            return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
        fault = (
            f"is cut off or is another file: its {len(content):,} decompressed bytes have the "
            f"SHA-256 {found}, not {source.checksums[name]}"
        )
    remedy = "Replace it"
    if data_dir is None:
        path.unlink()
        remedy = "It was deleted, so the next call downloads it again"
    raise ValueError(f"{path} {fault}. {remedy}; the original is {source.url}{name}.gz")


def _find(source: _Source, name: str, root: Path) -> Path:
    root = root.expanduser()
    for folder in (root / source.folder, root / source.torchvision_folder, root):
        for spelling in (name, name.replace("-idx", ".idx")):
            for path in (folder / spelling, folder / f"{spelling}.gz"):
                if path.is_file():
                    return path
    raise FileNotFoundError(
        f"There is no {name} or {name}.gz in {root / source.folder}. Put it there, from "
        f"{source.url}, or set neither data_dir nor {_FOLDER_VARIABLE} to download it."
    )


def _downloaded(source: _Source, name: str) -> Path:
    try:
        import pooch
    except ImportError as error:
        raise ImportError(
            "Downloading data needs pooch. In a clone of pp_bounded: pip install '.[studies]'. "
            f"Or name a folder with the files in data_dir or {_FOLDER_VARIABLE}."
        ) from error
    # The checksum is of the decompressed bytes, so the caller checks it.
    try:
        path = pooch.retrieve(
            f"{source.url}{name}.gz",
            known_hash=None,
            fname=f"{name}.gz",
            path=Path(pooch.os_cache("pp_bounded")) / source.folder,
        )
    except OSError as error:
        raise OSError(
            f"Could not download {name}: {error}. Try again, or put it under {source.folder}/ in a "
            f"folder and name that folder in data_dir or {_FOLDER_VARIABLE}."
        ) from error
    return Path(path)
