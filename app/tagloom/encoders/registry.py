"""The encoders, as data. `docs/encoder.md` gives the reason for each value."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tagloom.encoders.cache import Checkpoint
from tagloom.encoders.siglip.towers import WIDTH, SiglipImageTower, SiglipTextTower, SiglipTokenTower
from tagloom.encoders.spec import EncoderSpec
from tagloom.encoders.text import TextEncoder

_DATA_DIRECTORY = Path(__file__).with_name("data")

_SIGLIP_CHECKPOINT = Checkpoint(
    repository="google/siglip-base-patch16-224",
    revision="7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    checksums=(
        ("model.safetensors", "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8"),
        ("tokenizer.json", "c6e405cb7c670d56636a9402c81023a55bc6c3c53d89cf02b92f5c5005bfe920"),
    ),
    build_name="siglip-7fd15f0-int8-2",
)
_SIGLIP_TEXT_TOWER = SiglipTextTower(_SIGLIP_CHECKPOINT, "tokenizer.json", padding_token=1)
_SIGLIP = EncoderSpec(
    name="siglip",
    embedding_size=WIDTH,
    image=SiglipImageTower(
        _SIGLIP_TEXT_TOWER,
        _DATA_DIRECTORY / "siglip-ranges.safetensors",
        variant="",
        resampling="bicubic",
        merges=((5, 132),),
        outlier_layers=(0, 5),
        quantize_patches=True,
    ),
    text=TextEncoder(
        name="siglip",
        tower=_SIGLIP_TEXT_TOWER,
        prompts=("this is a photo of {}",),
        fallback_prompt="a photo of the {}",
        min_typicality=0.75,
        space_path=_DATA_DIRECTORY / "siglip-text-space.safetensors",
        slope=30.0,
        midpoints={"concept": 0.165, "tag": 0.185},
    ),
)

_SIGLIP2_CHECKPOINT = Checkpoint(
    repository="google/siglip2-base-patch16-224",
    revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    checksums=(
        ("model.safetensors", "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b"),
        ("tokenizer.model", "61a7b147390c64585d6c3543dd6fc636906c9af3865a5548f27f31aee1d4c8e2"),
    ),
    build_name="siglip2-75de2d5-int8-1",
)
_SIGLIP2_TEXT_TOWER = SiglipTextTower(_SIGLIP2_CHECKPOINT, "tokenizer.model", padding_token=0)
_SIGLIP2_TEXT = TextEncoder(
    name="siglip2",
    tower=_SIGLIP2_TEXT_TOWER,
    # English names score best in the prompt, and others bare. The average beats either, in both cases.
    prompts=("this is a photo of {}.", "{}"),
    space_path=_DATA_DIRECTORY / "siglip2-text-space.safetensors",
    # Logistic fits on the training rows of NUS-WIDE and Corel5k give slopes of 34 and 28, and 0.165 for concepts.
    slope=30.0,
    midpoints={"concept": 0.165, "tag": 0.185},
)
_SIGLIP2_IMAGE = SiglipImageTower(
    _SIGLIP2_TEXT_TOWER,
    _DATA_DIRECTORY / "siglip2-ranges.safetensors",
    variant="-224-1",
    resampling="bilinear",
    merges=((3, 172), (4, 140), (6, 100), (8, 76)),
    outlier_layers=(0, *range(5, 12)),
    quantize_patches=False,
)


def _create_siglip2(name: str, image: SiglipImageTower, relative_cost: float) -> EncoderSpec:
    tokens = SiglipTokenTower(**vars(image), projection_path=_DATA_DIRECTORY / "siglip2-token-space.safetensors")
    return EncoderSpec(name, WIDTH, image, _SIGLIP2_TEXT, relative_cost, tokens)


_SIGLIP2 = _create_siglip2("siglip2", _SIGLIP2_IMAGE, relative_cost=1.0)
FAST_ENCODER = _create_siglip2(
    "siglip2-fast",
    replace(_SIGLIP2_IMAGE, variant="-160-1", side=160, merges=((5, 64), (7, 42), (9, 30))),
    relative_cost=0.5,
)
"""The encoder that `train` suggests before a long run."""

DEFAULT_ENCODER = _SIGLIP2
"""The encoder of a new model directory."""

ENCODERS = {encoder.name: encoder for encoder in (_SIGLIP, _SIGLIP2, FAST_ENCODER)}


def get_encoder(blocks: Iterable[str]) -> EncoderSpec | None:
    """Return the encoder among the feature `blocks` of a model, or `None` if they are all classic."""
    return next((ENCODERS[block] for block in blocks if block in ENCODERS), None)
