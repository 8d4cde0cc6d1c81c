"""The `--encoding` option, for the text that does not declare its encoding: tables, caption files and IPTC."""

from tagloom.errors import UsageError

ENCODING_ADVICE = "Name its encoding with --encoding, such as cp1252, cp1251, shift_jis, gbk or utf-16"


def validate_encoding(encoding: str | None) -> str | None:
    """Return `encoding`, or raise `UsageError` if it is not the name of a text encoding."""
    if encoding is not None:
        try:
            b"\0\0\0\0".decode(encoding, errors="replace")
        except (LookupError, ValueError) as error:
            raise UsageError(
                f"--encoding {encoding!r} is not a text encoding. Use a name such as cp1252, shift_jis or utf-16."
            ) from error
    return encoding
