"""Moved to `tagloom.connectors.files.provenance`."""

from tagloom.connectors.files.provenance import *  # noqa: F403
