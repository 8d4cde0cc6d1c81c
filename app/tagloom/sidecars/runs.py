"""Moved to `tagloom.writing.runner`."""

from tagloom.writing.runner import *  # noqa: F403
