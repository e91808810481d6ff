"""Draw the confusion matrix as pixels, for TensorBoard."""

from contextlib import suppress
from typing import Any

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch.evaluation import Evaluation
from textclf_torch.report.charts import heatmap

_PALE, _DARK = np.array([247, 251, 255]), np.array([8, 64, 140])


def confusion_image(evaluation: Evaluation) -> np.ndarray:
    """Draw the confusion matrix as an RGB image: a uint8 array of shape (height, width, 3)."""
    from PIL import Image, ImageDraw, ImageFont

    shown = heatmap(evaluation)
    font: Any = ImageFont.load_default(13)
    if not "".join(shown.names).isascii():
        with suppress(OSError):  # Pillow's own font has little beyond ASCII.
            font = ImageFont.truetype("DejaVuSans.ttf", 13)
    names = drawable_names(shown.names, shown.labels, font)
    cell = max(32, 320 // max(len(names), 1))
    margin = 40 + int(max(map(font.getlength, names), default=0))
    grid = cell * len(names)
    image = Image.new("RGB", (margin + grid + 40,) * 2, "white")
    # Pillow draws only horizontal text, so the vertical text is drawn before a quarter turn.
    draw = ImageDraw.Draw(image)
    for column, name in enumerate(names):
        draw.text((margin - 6, margin + (column + 0.5) * cell), name, "black", font, "rm")
    draw.text((margin + grid / 2, 14), "true label", "gray", font, "mm")
    image = image.transpose(Image.Transpose.ROTATE_90)
    draw = ImageDraw.Draw(image)
    middle = margin + grid / 2
    caption = shown.caption
    if shown.is_excerpt:
        caption += '; the cell of "other" and "other" counts only errors'
    draw.text((middle, 20), caption, "black", font, "mm")
    title = "predicted instead" if evaluation.multilabel else "predicted"
    draw.text((middle, image.height - 14), title, "gray", font, "mm")
    for row, name in enumerate(names):
        draw.text((margin - 6, 40 + (row + 0.5) * cell), name, "black", font, "rm")
    for (row, column), share in np.ndenumerate(shown.shares):
        x, y = margin + column * cell, 40 + row * cell
        colour = _PALE + share**0.5 * (_DARK - _PALE)
        draw.rectangle((x, y, x + cell - 2, y + cell - 2), tuple(colour.astype(int).tolist()))
        if count := shown.counts[row, column]:
            ink = "white" if share > 0.35 else "black"
            text = str(count) if count < 10 ** (cell // 8) else f"{count // 1000}k"
            draw.text((x + cell / 2, y + cell / 2), text, ink, font, "mm")
    return np.array(image)


def drawable_names(names: list[str], positions: list[int], font: Any) -> list[str]:
    """Shorten label names for the image. If the font cannot draw label 7's name, show "#7"."""
    names = [shorten(name, 26) for name in names]
    # A font draws the same box for every character that it lacks, and no font has U+10FFFF.
    box = bytes(font.getmask("\U0010ffff"))
    missing = {
        char for char in set("".join(names)) if char > "~" and bytes(font.getmask(char)) == box
    }
    return [
        f"#{position}" if missing & set(name) else name
        for name, position in zip(names, positions, strict=True)
    ]
