"""Image files: discovery, photo identity, and decoding to upright sRGB pixels for training, the CLI and HTTP."""

from tagloom.images.decoder import ImageSource, decode_image
from tagloom.images.discovery import DiscoveryReport, find_enclosing_bundle, find_images, find_photos
from tagloom.images.files import FileSource, compute_content_hash, escape_path, read_image_bytes
from tagloom.images.identity import Fingerprint, compute_fingerprint, compute_photo_identity, refresh_fingerprint
from tagloom.images.photo import Photo
from tagloom.images.thumbnails import make_thumbnail

__all__ = [
    "DiscoveryReport",
    "FileSource",
    "Fingerprint",
    "ImageSource",
    "Photo",
    "compute_content_hash",
    "compute_fingerprint",
    "compute_photo_identity",
    "decode_image",
    "escape_path",
    "find_enclosing_bundle",
    "find_images",
    "find_photos",
    "make_thumbnail",
    "read_image_bytes",
    "refresh_fingerprint",
]
