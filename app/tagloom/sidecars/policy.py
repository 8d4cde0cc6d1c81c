"""Moved to `tagloom.writing.policy`."""

from tagloom.writing.policy import *  # noqa: F403
