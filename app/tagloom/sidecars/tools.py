"""Moved to `tagloom.connectors.files.photo_tools`."""

type Tool = str
