"""The exception tree. Every message names the cause and is safe to show to a user."""


class TagloomError(Exception):
    """Base class of every expected failure."""


class UsageError(TagloomError):
    """A request or command has invalid arguments."""


class ConflictError(UsageError):
    """The operation conflicts with the current state, such as undoing an edit twice."""


class NotFoundError(TagloomError):
    """The image, label, edit or version does not exist."""


class TooLargeError(TagloomError):
    """The input exceeds a documented limit."""


class ImageError(TagloomError):
    """The image file is empty, unreadable, truncated or corrupt."""


class NotAnImageError(ImageError):
    """The file is not in a supported image format."""


class MetadataError(TagloomError):
    """A sidecar or embedded metadata cannot be read or written."""


class SourceError(TagloomError):
    """A source cannot be used for training."""


class ModelError(TagloomError):
    """A model directory is missing, corrupt, or in a newer format."""


class EncoderError(TagloomError):
    """The encoder cannot be downloaded, built or reproduced on this machine."""


class StorageError(TagloomError):
    """Storage is temporarily unavailable: a full disk, or a database that is down."""


class BusyError(TagloomError):
    """A queue is full, or the same work is already running. Retrying later may succeed."""


class ServiceError(TagloomError):
    """`tagloom.Client` cannot reach the service, or the service refused it or failed."""


HTTP_STATUSES: dict[type[TagloomError], int] = {
    NotAnImageError: 415,
    ImageError: 400,
    TooLargeError: 413,
    NotFoundError: 404,
    ConflictError: 409,
    UsageError: 422,
}
"""The HTTP status of each client error, subclasses first. Any other `TagloomError` may be temporary, and gets 503."""
