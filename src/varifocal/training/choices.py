"""The settings that are chosen by looking at the training images. Each is printed with its reason."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from varifocal.data.images import read_image
from varifocal.data.levels import Levels
from varifocal.data.stretching import choose_stretch
from varifocal.data.symmetry import Choice, Symmetries
from varifocal.inference.metadata import ModelMetadata
from varifocal.records import DataError, Split
from varifocal.training.settings import Settings

TONE_IMAGES = 24
TONE_STEP = 8  # values this close count as one tone
MIN_TWO_TONE_SHARE = 0.85  # of the pixels; photos have 0.2 to 0.5
TWO_TONE_RATE = 0.2  # photos lose AP at half of this

type Say = Callable[[str], None]


def with_geometry(settings: Settings, train: Split, metadata: ModelMetadata, say: Say) -> Settings:
    """Choose the flips and the stretching, where they were left open."""
    levels = metadata.preprocessing.levels
    symmetries = Symmetries(train, metadata.classes, levels, metadata.preprocessing.long_side)
    choosers: dict[str, Callable[[], Choice]] = {"flip": symmetries.flip}
    if settings.augment:
        choosers["flip_vertically"] = symmetries.flip_vertically
        choosers["stretch"] = lambda: choose_stretch(train, levels)
    chosen: dict[str, Any] = {}
    for name, choose in choosers.items():
        if getattr(settings, name) is None:
            choice = choose()
            say(f"{name} = {str(choice.value).lower()}: {choice.reason}")
            chosen[name] = choice.value
    return replace(settings, **chosen)


def with_backbone_rate(settings: Settings, train: Split, metadata: ModelMetadata, say: Say) -> Settings:
    """A backbone that was trained on photos has little to forget on scans and drawings, and much to learn."""
    if settings.backbone_rate is None or settings.backbone_rate >= TWO_TONE_RATE:
        return settings
    if _two_tone_share(train, metadata.preprocessing.levels, metadata.preprocessing.long_side) < MIN_TWO_TONE_SHARE:
        say(f"backbone_rate = {settings.backbone_rate}: the images have many tones, as photos do")
        return settings
    say(f"backbone_rate = {TWO_TONE_RATE}: the images have two tones, as scans do")
    return replace(settings, backbone_rate=TWO_TONE_RATE)


def _two_tone_share(split: Split, levels: Levels | None, size: int) -> float:
    """The share of a typical image's values that lie in its two most common tones."""
    shares: list[float] = []
    for path in split.sample(TONE_IMAGES).paths:
        with suppress(DataError):  # it is reported when training meets it
            values = read_image(path, levels, long_side=2 * size).pixels[::3, ::3].ravel()
            counts = np.sort(np.bincount(values // TONE_STEP))
            shares.append(counts[-2:].sum() / len(values))
    return float(np.median(shares or [0]))
