"""Format 1. A new library gets its tables directly from `schema.py`, so this revision only starts the chain."""

revision = "0001"
down_revision = None


def upgrade() -> None:
    """Do nothing: no format precedes this one."""
