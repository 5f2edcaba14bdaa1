"""Drawing detections on a photograph."""

import io
from typing import Any

from dpoly.errors import require

_COLOUR = (255, 214, 0)


def drawn(image: Any, detections: Any, as_jpeg: bool) -> bytes:
    """Draws each box and its score on the RGB `image`, in place, and returns the image as JPEG or PNG bytes."""
    pen, size = require("PIL.ImageDraw", "images").Draw(image), max(max(image.size) // 45, 11)
    font = require("PIL.ImageFont", "images").load_default(size)
    for *box, score in detections[::-1]:
        pen.rectangle(box, outline=_COLOUR, width=max(size // 5, 2))
        pen.rectangle(pen.textbbox(box[:2], f" {score:.2f} ", font), fill=_COLOUR)
        pen.text(box[:2], f" {score:.2f} ", "black", font)
    image.save(file := io.BytesIO(), "JPEG" if as_jpeg else "PNG", quality=92)
    return file.getvalue()
