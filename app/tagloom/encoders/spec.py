"""`EncoderSpec`: everything that determines an embedding. Thread counts belong to the machine, and are not in it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from tagloom.arrays import ByteArray, Features, FloatArray, normalize_rows
from tagloom.encoders.text import TextEncoder
from tagloom.encoders.tokens import ImageTokens, TokenFormat
from tagloom.errors import EncoderError
from tagloom.progress import ProgressCallback, ignore_progress

type ImageEncoder = Callable[[Image.Image], ImageEncoding]
"""Encodes an upright RGB image. Thread-safe."""

_REFERENCE_PATTERN_SIDE = 224
_REFERENCE_TOLERANCE = 0.06
"""A distance between unit vectors. Rounding on other CPUs moves the reference by up to 0.04, and fp32 by 0.08."""


class ImageEncoding(NamedTuple):
    """The output for one image."""

    embedding: FloatArray
    """A float32 unit vector."""
    tokens: ByteArray | None = None
    """From `TokenFormat.pack_tokens`, if the tower is a `TokenTower`."""


class ImageTower(Protocol):
    """A hashable description of an image model."""

    @property
    def key(self) -> str:
        """Changes whenever the embedding of any image does."""

    def load(self, progress: ProgressCallback) -> ImageEncoder:
        """Return the process's instance of the model, downloading and building it if necessary."""


class TokenTower(ImageTower, Protocol):
    """An image model that also gives token vectors."""

    @property
    def token_key(self) -> str:
        """Changes whenever the tokens of any image do."""

    @property
    def token_format(self) -> TokenFormat:
        """The layout of `ImageEncoding.tokens`."""


@dataclass(frozen=True)
class EncoderSpec:
    """One encoder.

    Attributes:
        name: The name of its feature block, as `--features` takes it.
        embedding_size: The length of an image or text embedding.
        image: The image model. Its key is the one under which features are stored.
        text: The text model, with its prompts and zero-shot calibration. Encoders may share one.
        relative_cost: CPU time per image, as a multiple of the default encoder's.
        tokens: `image` with token vectors, which replaces it in a model that has `token_block`.
    """

    name: str
    embedding_size: int
    image: ImageTower
    text: TextEncoder
    relative_cost: float = 1.0
    tokens: TokenTower | None = None

    @property
    def token_block(self) -> str:
        """The name of the feature block that holds its token vectors."""
        return f"{self.name}-tokens"

    def get_tokens(self, features: Features) -> ImageTokens | None:
        """Return the token vectors among `features`, or `None` if they have none."""
        if self.tokens is None or self.token_block not in features:
            return None
        return ImageTokens(self.tokens.token_format, features[self.token_block])

    def check_reference_vector(self, reference: Sequence[float]) -> None:
        """Raise `EncoderError` unless `reference` was computed by this encoder, on any CPU."""
        local = self.get_reference_vector()
        distance = math.dist(reference, local) if len(reference) == len(local) else math.inf
        if not distance <= _REFERENCE_TOLERANCE:  # NaN fails too.
            raise EncoderError(
                f"This machine's {self.name} encoder does not reproduce the model's reference vector (distance "
                f"{distance:.3f}, limit {_REFERENCE_TOLERANCE}), so their features cannot be mixed. Use the release of "
                "tagloom that trained the model, or train into a new model directory."
            )

    def get_reference_vector(self) -> list[float]:
        """Return this machine's embedding of a fixed pattern, which a model stores to detect a different encoder."""
        return list(compute_reference_vector(self.image.load(ignore_progress)))


@cache
def compute_reference_vector(encode: ImageEncoder) -> tuple[float, ...]:
    """Return the mean embedding of a fixed pattern in four rotations. The mean reduces rounding noise."""
    y, x = np.mgrid[:_REFERENCE_PATTERN_SIDE, :_REFERENCE_PATTERN_SIDE].astype(np.uint8)
    pattern = np.dstack([x ^ y, x | y, x & y])
    embeddings = [encode(Image.fromarray(np.rot90(pattern, turns))).embedding for turns in range(4)]
    return tuple(normalize_rows(np.mean(embeddings, axis=0)).tolist())
