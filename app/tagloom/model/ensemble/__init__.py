"""Combines the scorers into calibrated probabilities."""
