"""The confusion matrix as pixels, for TensorBoard."""

import numpy as np

from textclf_torch.evaluation import Evaluation
from textclf_torch.phrasing import shorten
from textclf_torch.report.heatmap import heatmap

_NAME_COLUMNS = 26
_DPI = 100


def confusion_image(evaluation: Evaluation) -> np.ndarray:
    """Return an image of shape (height, width, 3), uint8.

    A label that the font cannot draw is shown as its position in the list of labels: #0, #1, ...
    """
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    shown = heatmap(evaluation)
    names = drawable_names(shown.names, shown.labels)
    size = max(len(names), 1)
    # In inches, worked out here because a layout engine would draw everything twice.
    grid, edge = max(3.2, 0.32 * size), 0.5
    margin = 0.55 + 0.08 * max(map(len, names), default=0)
    side = margin + grid + edge
    figure = Figure(figsize=(side, side), dpi=_DPI)
    canvas = FigureCanvasAgg(figure)
    axes = figure.add_axes((margin / side, margin / side, grid / side, grid / side))
    if names:
        axes.imshow(np.sqrt(shown.shares), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=9, parse_math=False)
    axes.set_yticks(range(len(names)), names, fontsize=9, parse_math=False)
    axes.set_xlabel("predicted instead" if evaluation.multilabel else "predicted")
    axes.set_ylabel("true label")
    axes.set_title(shown.caption, fontsize=10)
    # Text is slow to draw, and the faintest cells say little.
    for row, column in np.argwhere(shown.shares > (0.02 if size > 10 else 0)):
        axes.text(
            column,
            row,
            str(shown.counts[row, column]),
            ha="center",
            va="center",
            fontsize=7 if size > 6 else 11,
            color="white" if shown.shares[row, column] > 0.35 else "black",
        )
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def drawable_names(names: list[str], positions: list[int]) -> list[str]:
    from matplotlib.font_manager import FontProperties, findfont, get_font

    glyphs = get_font(findfont(FontProperties())).get_charmap()
    short = (shorten(name, _NAME_COLUMNS) for name in names)
    return [
        name if all(ord(char) in glyphs for char in name) else f"#{position}"
        for name, position in zip(short, positions, strict=True)
    ]
