"""Pixels -> features, block by block."""

from tagloom.features.extractor import DEFAULT_BLOCKS, FeatureExtractor, get_block_size, get_extractor_key, parse_blocks

__all__ = [
    "DEFAULT_BLOCKS",
    "FeatureExtractor",
    "get_block_size",
    "get_extractor_key",
    "parse_blocks",
]
