"""Decode, extract and store: the write path shared by uploads, training and backfill."""
