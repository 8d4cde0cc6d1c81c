"""Moved to `tagloom.connectors.files.keywords`."""

from tagloom.connectors.files.keywords import *  # noqa: F403
