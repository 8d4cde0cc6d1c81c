"""The database backends: SQLite and PostgreSQL."""
