"""Metrics, held-out summaries, and the report."""

from tagloom_training.evaluation.held_out import detect_regression, format_held_out_summary

__all__ = ["detect_regression", "format_held_out_summary"]
