"""The keywords that people gave a photo, in the image or in its sidecars. Nothing here decodes pixels."""
