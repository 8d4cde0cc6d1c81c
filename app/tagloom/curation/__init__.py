"""Improving a library: the audit, active learning, duplicates, and the vocabulary."""
