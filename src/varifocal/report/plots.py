"""The report's charts, as SVG for `<img>`, where nothing in them can run."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray

# The browser sets the text, so any script shows; and a dollar sign is not mathematics.
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
}
MAX_POINTS = 1500


@contextmanager
def _chart(x_label: str, y_label: str) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        axes = Figure(figsize=(4.8, 3.3)).add_axes((0.13, 0.15, 0.84, 0.81))
        axes.set(xlabel=x_label, ylabel=y_label)
        yield axes


def _data_url(axes: Any) -> str:
    contents = io.BytesIO()
    axes.figure.savefig(contents, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(contents.getvalue()).decode()


def curves(x: Any, series: Sequence[tuple[str, Any]], x_label: str, y_label: str, *, top: float | None = None) -> str:
    with _chart(x_label, y_label) as axes:
        lines = [axes.plot(x, y, marker="o" if len(x) < 15 else "", markersize=4)[0] for _, y in series]
        names = ["".join(filter(str.isprintable, name))[:28] for name, _ in series]
        axes.legend(lines, names)
        axes.set_ylim(0, top)
        return _data_url(axes)


def scatter(ious: ndarray, scores: ndarray) -> str:
    with _chart("true IoU", "score") as axes:
        step = max(1, int(np.ceil(len(ious) / MAX_POINTS)))
        axes.plot(ious[::step], scores[::step], ".", alpha=0.35, markeredgewidth=0)
        axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
        axes.set_xlim(0, 1)
        return _data_url(axes)
