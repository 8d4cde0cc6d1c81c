"""Pretrained encoders: images and texts -> embeddings in one space. No other package names an encoder."""

from tagloom.encoders.registry import DEFAULT_ENCODER, ENCODERS, FAST_ENCODER, get_encoder
from tagloom.encoders.spec import EncoderSpec
from tagloom.encoders.text import TextEncoder

__all__ = ["DEFAULT_ENCODER", "ENCODERS", "FAST_ENCODER", "EncoderSpec", "TextEncoder", "get_encoder"]
