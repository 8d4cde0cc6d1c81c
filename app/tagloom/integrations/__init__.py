"""Protocols of other photo servers: Immich and PhotoPrism."""
