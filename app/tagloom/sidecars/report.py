"""Moved to `tagloom.writing.report`."""

from tagloom.writing.report import *  # noqa: F403
