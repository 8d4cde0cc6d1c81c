"""A library in PostgreSQL, shared by replicas."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from tagloom.errors import UsageError
from tagloom.library.database import Database
from tagloom.library.migrations import is_current, migrate

# Advisory lock keys. The first four bytes are ASCII "tagl".
_TRAINING_LOCK = 0x7461_676C
_MIGRATION_LOCK = 0x7461_676C_0001
_ACQUIRE_TRAINING_LOCK = text(f"SELECT pg_try_advisory_lock({_TRAINING_LOCK}, 0)")
_FIND_TRAINING_LOCK = text(
    f"SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND classid = {_TRAINING_LOCK} AND objsubid = 2"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)

# An unreachable server must cause an error within seconds. The URL can override these.
_TIMEOUTS = {"connect_timeout": "5", "keepalives_idle": "15", "keepalives_interval": "5", "tcp_user_timeout": "30000"}

# JIT compilation takes longer than any of the library's queries. The planner cannot see how many values `is_in` passes,
# and after a bulk import it has no statistics, so it would scan whole tables to find a few rows.
_PLANNER_SETTINGS = "SET jit = off; SET enable_seqscan = off; SET enable_mergejoin = off; SET random_page_cost = 1.1"


class PostgresDatabase(Database):
    """Connects to `url`, creating or migrating the tables first. It reconnects after a server restart."""

    def __init__(self, url: str) -> None:
        try:
            address = make_url(url)
        except ArgumentError, ValueError:
            address = None
        if address is None or address.get_backend_name() not in ("postgresql", "postgres"):
            raise UsageError("The database URL must look like postgresql://user:password@host/database.")
        try:
            engine = create_engine(
                address.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **address.query}),
                isolation_level="AUTOCOMMIT",
                client_encoding="utf8",
                pool_pre_ping=True,
                hide_parameters=True,
            )
        except ImportError as error:
            raise UsageError("PostgreSQL needs tagloom's `postgres` extra: install tagloom[postgres].") from error
        event.listen(engine, "connect", lambda connection, _: connection.execute(_PLANNER_SETTINGS))
        super().__init__(engine)
        with self.connect() as connection:
            if not is_current(connection):
                connection.exec_driver_sql("BEGIN")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
                migrate(connection)
                connection.commit()

    @contextmanager
    def try_training_lock(self) -> Iterator[bool]:
        """Yield whether the lock was acquired. The server releases it if this process dies."""
        with self.connect() as connection:
            connection.detach()  # The lock belongs to the session, so the session must not return to the pool.
            try:
                yield bool(connection.scalar(_ACQUIRE_TRAINING_LOCK))
            finally:
                try:
                    connection.execute(text("SELECT pg_advisory_unlock_all()"))
                except DBAPIError:
                    connection.invalidate()

    def is_training_locked(self) -> bool:
        with self.connect() as connection:
            return connection.scalar(_FIND_TRAINING_LOCK) is not None
