"""Columns to model inputs, one record at a time and from constants alone.

A mean, quantile or vocabulary fitted to the records would reveal them outside the privacy budget, and
clients would have to agree on it first. Nothing is fitted here.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]


def magnitudes(values: ArrayLike, unit: ArrayLike, top: ArrayLike, waves: int = 8) -> Floats:
    """Encode (records, columns) of non-negative amounts as (records, columns * waves).

    `unit`, the smallest amount that matters, and `top`, the largest, are one number or one per column.
    An amount's place between them on a log scale is expanded in sine waves, so that even a model without
    hidden layers can respond to a band of values. Zero, missing and negative amounts all encode as zeros.
    """
    amounts = np.clip(np.nan_to_num(np.asarray(values, np.float64)), 0, top)
    place = (np.log1p(np.divide(amounts, unit)) / np.log1p(np.divide(top, unit))).astype(np.float32)
    frequencies = (np.pi * (np.arange(waves) + 0.5)).astype(np.float32)
    encoded = np.sin(place[:, :, None] * frequencies) / np.float32(np.sqrt(waves))
    return encoded.reshape(len(place), place.shape[1] * waves)


def categories(values: ArrayLike, known: Sequence[str]) -> Floats:
    """One-hot encode (records,) as (records, known); any other value encodes as zeros."""
    return (np.asarray(values)[:, None] == np.asarray(known)).astype(np.float32)
