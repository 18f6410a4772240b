"""Setting images aside for validation, and knowing them again later."""

import hashlib
import os

import numpy as np

from varifocal.records import Split

SHARE, MOST = 0.2, 1000


def fingerprints(split: Split) -> list[str]:
    """Short marks that survive moving and converting a data set, and do not give away its file names."""
    facts = (f"{os.path.basename(path)} {os.path.getsize(path)}" for path in split.paths)
    return [hashlib.blake2b(os.fsencode(text), digest_size=6).hexdigest() for text in facts]


def hold_out(split: Split) -> tuple[Split, Split]:
    """The rest, and a fifth. Ranking by fingerprint is a fixed shuffle, the same for every seed and file order."""
    order = np.argsort(fingerprints(split), kind="stable")
    count = min(max(round(SHARE * len(split)), 1), MOST)
    labelled = np.flatnonzero(np.diff(split.starts)[order] > 0)
    if len(labelled) > 1:  # neither part may be all background
        first, last = labelled[[0, -1]]
        order = np.r_[order[first], np.delete(order, [first, last]), order[last]]
    return split.subset(np.sort(order[count:])), split.subset(np.sort(order[:count]))
