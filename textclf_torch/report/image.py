"""Draw the confusion matrix as pixels, for TensorBoard."""

from contextlib import suppress
from typing import Any

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch.evaluation import Evaluation
from textclf_torch.report.heatmap import heatmap

_PALE, _DARK = np.array([247, 251, 255]), np.array([8, 64, 140])


def confusion_image(evaluation: Evaluation) -> np.ndarray:
    """Return an image of shape (height, width, 3), uint8."""
    from PIL import Image, ImageDraw, ImageFont

    shown = heatmap(evaluation)
    font: Any = ImageFont.load_default(13)
    if not "".join(shown.names).isascii():
        with suppress(OSError):  # Pillow's own font has little beyond ASCII.
            font = ImageFont.truetype("DejaVuSans.ttf", 13)
    names = drawable_names(shown.names, shown.labels, font)
    cell = max(32, 320 // max(len(names), 1))
    margin, grid = 40 + int(max(map(font.getlength, names), default=0)), cell * len(names)
    image = Image.new("RGB", (margin + grid + 40,) * 2, "white")
    # Pillow draws only horizontal text, so the vertical text is drawn before a quarter turn.
    draw = ImageDraw.Draw(image)
    for column, name in enumerate(names):
        draw.text((margin - 6, margin + (column + 0.5) * cell), name, "black", font, "rm")
    draw.text((margin + grid / 2, 14), "true label", "gray", font, "mm")
    image = image.transpose(Image.Transpose.ROTATE_90)
    draw, middle = ImageDraw.Draw(image), margin + grid / 2
    caption = shown.caption + '; "other" against "other" counts only errors' * shown.is_excerpt
    draw.text((middle, 20), caption, "black", font, "mm")
    title = "predicted instead" if evaluation.multilabel else "predicted"
    draw.text((middle, image.height - 14), title, "gray", font, "mm")
    for row, name in enumerate(names):
        draw.text((margin - 6, 40 + (row + 0.5) * cell), name, "black", font, "rm")
    for (row, column), share in np.ndenumerate(shown.shares):
        x, y, colour = margin + column * cell, 40 + row * cell, _PALE + share**0.5 * (_DARK - _PALE)
        draw.rectangle((x, y, x + cell - 2, y + cell - 2), tuple(colour.astype(int).tolist()))
        if count := shown.counts[row, column]:
            ink = "white" if share > 0.35 else "black"
            text = str(count) if count < 10 ** (cell // 8) else f"{count // 1000}k"
            draw.text((x + cell / 2, y + cell / 2), text, ink, font, "mm")
    return np.array(image)


def drawable_names(names: list[str], positions: list[int], font: Any) -> list[str]:
    """Shorten the names. A name that the font cannot draw becomes its position: #0, #1, ..."""
    short, missing = [shorten(name, 26) for name in names], bytes(font.getmask("\U0010ffff"))
    lacking = {c for c in set("".join(short)) if c > "~" and bytes(font.getmask(c)) == missing}
    return [f"#{i}" if lacking & set(s) else s for s, i in zip(short, positions, strict=True)]
