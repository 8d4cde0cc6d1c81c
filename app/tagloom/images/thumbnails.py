"""The small copy of an image that the library stores."""

import io

from PIL import Image

_SHORT_SIDE = 256
_MAX_LONG_SIDE = 1024
_JPEG_QUALITY = 88


def make_thumbnail(image: Image.Image) -> bytes:
    """Return a decoded `image` as a JPEG with no metadata: enough pixels to show in a grid, and to encode again."""
    scale = min(1.0, _SHORT_SIDE / min(image.size))
    width, height = (min(round(side * scale), _MAX_LONG_SIDE) for side in image.size)
    thumbnail = image.resize((width, height), Image.Resampling.BICUBIC)
    thumbnail.info = {}
    output = io.BytesIO()
    thumbnail.save(output, "JPEG", quality=_JPEG_QUALITY, optimize=True)
    return output.getvalue()
