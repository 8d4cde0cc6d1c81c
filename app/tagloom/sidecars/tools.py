"""Moved to `tagloom.connectors.files.photo_tools`."""

from tagloom.connectors.files.photo_tools import *  # noqa: F403
