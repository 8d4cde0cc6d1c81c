"""The feature blocks that `--features` names, and the extractor that every interface computes them with."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from tagloom.arrays import Features
from tagloom.encoders import DEFAULT_ENCODER, ENCODERS, get_encoder
from tagloom.encoders.spec import EncoderSpec, ImageEncoder, TokenTower
from tagloom.errors import UsageError
from tagloom.features.classic import CLASSIC_BLOCKS, extract_classic_features
from tagloom.progress import ProgressCallback, ignore_progress

DEFAULT_BLOCKS = ("color", "edge", DEFAULT_ENCODER.name, DEFAULT_ENCODER.token_block)


def get_block_size(block: str) -> int:
    if tower := _list_token_towers().get(block):
        return tower.token_format.byte_count
    return CLASSIC_BLOCKS[block].size if block in CLASSIC_BLOCKS else ENCODERS[block].embedding_size


def get_extractor_key(block: str) -> str | None:
    """Return the key under which `block` is stored, or `None` if it is unknown. New values need a new key."""
    if block in CLASSIC_BLOCKS:
        return f"{block}-1"
    if tower := _list_token_towers().get(block):
        return tower.token_key
    return ENCODERS[block].image.key if block in ENCODERS else None


def parse_blocks(names: str | Iterable[str]) -> tuple[str, ...]:
    """Return the distinct blocks of a list such as `color,edge` or `classic,siglip2`, in canonical order.

    `tokens` stands for the token block of the encoder in the list.
    """
    blocks = {name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names)} - {""}
    if "classic" in blocks:
        blocks = blocks - {"classic"} | CLASSIC_BLOCKS.keys()
    known_blocks = [*CLASSIC_BLOCKS, *ENCODERS]
    token_blocks = {block for block in blocks if block == "tokens" or block in _list_token_towers()}
    unknown_blocks = sorted(blocks.difference(known_blocks, token_blocks))
    if unknown_blocks or not blocks:
        reason = f"Unknown feature block {unknown_blocks[0]!r}" if unknown_blocks else "No feature block is named"
        raise UsageError(f"{reason}. Choose from {', '.join(known_blocks)}, tokens, or classic for the first five.")
    if len(encoders := sorted(blocks & ENCODERS.keys())) > 1:
        raise UsageError(f"A model has at most one encoder, but the features name {' and '.join(encoders)}.")
    ordered_blocks = tuple(name for name in known_blocks if name in blocks)
    if not token_blocks:
        return ordered_blocks
    encoder = get_encoder(blocks)
    if encoder is None or encoder.tokens is None or token_blocks - {"tokens", encoder.token_block}:
        choices = " or ".join(f"{name},tokens" for name, spec in ENCODERS.items() if spec.tokens)
        raise UsageError(f"Token vectors need the encoder that computes them: name {choices}.")
    return (*ordered_blocks, encoder.token_block)


def _list_token_towers() -> dict[str, TokenTower]:
    return {encoder.token_block: encoder.tokens for encoder in ENCODERS.values() if encoder.tokens}


class FeatureExtractor:
    """Computes `blocks`. Thread-safe: throughput is highest with one caller per CPU, and results do not depend on it.

    A pickle holds no weights: the process that loads it loads the encoder, and checks the reference vector.

    Args:
        reference: A model's reference vector. `EncoderError` is raised unless this machine reproduces it.
        lazy: Whether loading and checking the encoder wait for the first image.
        progress: Follows the encoder's first download and build.
    """

    def __init__(
        self,
        blocks: Iterable[str],
        *,
        reference: Sequence[float] | None = None,
        lazy: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.blocks = parse_blocks(blocks)
        self.keys = {block: str(get_extractor_key(block)) for block in self.blocks}
        self.encoder = get_encoder(self.blocks)
        self._classic_blocks = [block for block in self.blocks if block in CLASSIC_BLOCKS]
        self._reference, self._progress = reference, progress
        self._encode: ImageEncoder | None = None
        if self.encoder and not lazy:
            self._load_encoder(self.encoder)

    def get_reference_vector(self) -> list[float] | None:
        """Return the reference vector for a model to store, or `None` without an encoder."""
        if self.encoder is None:
            return None
        if self._reference:
            return list(self._reference)
        self._load_encoder(self.encoder)
        return self._select_tower(self.encoder).get_reference_vector()

    def extract(self, image: Image.Image) -> Features:
        """Return each block of an upright RGB image, as a 1 x size array."""
        vectors: dict[str, Any] = extract_classic_features(image, self._classic_blocks) if self._classic_blocks else {}
        if self.encoder:
            vectors[self.encoder.name], vectors[self.encoder.token_block] = self._load_encoder(self.encoder)(image)
        return {block: vectors[block][None] for block in self.blocks}

    def _load_encoder(self, encoder: EncoderSpec) -> ImageEncoder:
        if self._encode is None:
            encoder = self._select_tower(encoder)
            encode = encoder.image.load(self._progress)
            if self._reference is not None:
                encoder.check_reference_vector(self._reference)
            self._encode = encode
        return self._encode

    def _select_tower(self, encoder: EncoderSpec) -> EncoderSpec:
        """Return `encoder` with the tower that computes `blocks`, so that a process loads only that one."""
        return (
            replace(encoder, image=encoder.tokens) if encoder.tokens and encoder.token_block in self.keys else encoder
        )

    def __reduce__(self) -> tuple[object, ...]:
        return _restore_extractor, (self.blocks, self.get_reference_vector())


def _restore_extractor(blocks: tuple[str, ...], reference: list[float] | None) -> FeatureExtractor:
    return FeatureExtractor(blocks, reference=reference)
