"""A small synthetic collection, for a demo that needs no download."""

from tagloom_training.demo.drawing import draw_collection, draw_picture

__all__ = ["draw_collection", "draw_picture"]
