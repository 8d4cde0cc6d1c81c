"""Moved to `tagloom.connectors.files.attribution`."""

from tagloom.connectors.files.attribution import *  # noqa: F403
