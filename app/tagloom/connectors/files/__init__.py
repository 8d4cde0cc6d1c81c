"""A directory of photos with their sidecars."""
