"""An Immich server as a source and a target, through its HTTP API."""
