"""Data sets and images. Nothing here imports torch."""

from varifocal.data.loading import load_dataset

__all__ = ["load_dataset"]
