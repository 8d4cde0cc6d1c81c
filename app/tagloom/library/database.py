"""Connections, transactions and query building blocks for SQLite and PostgreSQL."""

import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Engine,
    Integer,
    Select,
    Table,
    Text,
    bindparam,
    cast,
    delete,
    func,
    insert,
    select,
    update,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from tagloom.arrays import IntArray
from tagloom.errors import StorageError
from tagloom.library.schema import settings, state

_INCREMENT_REVISION = update(state).values(revision=state.c.revision + 1)


class Database:
    """Provides transactions, and translates driver errors to `StorageError`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._write_lock = threading.Lock()

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Yield a connection in autocommit mode."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            raise StorageError(f"The library cannot be used: {self._describe_error(error)}") from error
        except PoolTimeoutError as error:
            raise StorageError("The library cannot be used: the connection pool is exhausted.") from error

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Yield a transaction that reads one snapshot."""
        with self.connect() as connection:
            is_postgres = connection.dialect.name == "postgresql"
            connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ" if is_postgres else "BEGIN")
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Yield a transaction that is durable on exit.

        It starts by incrementing the revision, which blocks other writers, so revisions follow commit order.
        """
        with self._lock_writes(), self.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            connection.execute(_INCREMENT_REVISION)
            yield connection
            connection.commit()

    def purge_deleted_data(self) -> None:
        """Remove copies of deleted rows from the database's files, if the backend can."""

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _lock_writes(self) -> Iterator[None]:
        """Queue this process's writers, so that they neither poll nor occupy pooled connections."""
        with self._write_lock:
            yield

    def _describe_error(self, error: DBAPIError) -> str:
        return str(error.orig).strip().partition("\n")[0]


class _JsonValues(FunctionElement[Any]):
    """A subquery over the elements of a JSON array parameter."""

    inherit_cache = True
    sql_type = "text"


class _JsonIntegers(_JsonValues):
    inherit_cache = True
    sql_type = "bigint"


@compiles(_JsonValues)
def _compile_json_values(element: _JsonValues, compiler: SQLCompiler, **options: Any) -> str:
    array = compiler.process(element.clauses, **options)
    if compiler.dialect.name == "sqlite":
        return f"(SELECT value FROM json_each({array}))"
    return f"(SELECT CAST(value AS {element.sql_type}) FROM json_array_elements_text(CAST({array} AS json)))"


def is_in(column: ColumnElement[Any], values: Iterable[int] | Iterable[str] | IntArray) -> ColumnElement[bool]:
    """Return `column IN values`. The values travel as one parameter, so their number is unlimited."""
    array = json.dumps(values.tolist() if isinstance(values, np.ndarray) else list(values))
    subquery = _JsonIntegers if isinstance(column.type, Integer) else _JsonValues
    return column.bool_op("IN")(subquery(bindparam(None, array, type_=Text)))


def read_mapping[Key, Value](connection: Connection, query: Select[Key, Value]) -> dict[Key, Value]:
    """Return a two-column result as a dictionary."""
    return dict(connection.execute(query).all())


def aggregate_integers(column: ColumnElement[int]) -> ColumnElement[str]:
    """Return an aggregate for `parse_integers`. One string is much faster to fetch than one row for each value."""
    return func.aggregate_strings(cast(column, Text), ",")


def parse_integers(text: str | None) -> IntArray:
    return np.fromstring(text or "", dtype=np.int64, sep=",")


def sort_distinct(values: IntArray) -> IntArray:
    """Return what `np.unique` does. Its hash table is several times slower on row numbers, which are partly sorted."""
    values = np.sort(values)
    return values[np.diff(values, prepend=values[:1] - 1) > 0]


def read_sorted_integers(connection: Connection, query: Select[Any]) -> IntArray:
    """Return the distinct values of a query's one integer column, sorted."""
    aggregate = query.with_only_columns(aggregate_integers(query.selected_columns[0]))
    return sort_distinct(parse_integers(connection.scalar(aggregate)))


def insert_rows(connection: Connection, table: Table, rows: Iterable[Mapping[str, Any]]) -> None:
    if parameters := list(rows):
        connection.execute(insert(table), parameters)


def delete_rows(connection: Connection, column: Column[Any], values: Iterable[int] | Iterable[str]) -> None:
    connection.execute(delete(column.table).where(is_in(column, values)))


def get_next_number(connection: Connection, column: Column[int]) -> int:
    return (connection.scalar(select(func.max(column))) or 0) + 1


def read_setting(connection: Connection, name: str) -> Any:
    """Return the JSON value of a setting, or `None`."""
    return connection.scalar(select(settings.c.value).where(settings.c.name == name))


def write_setting(connection: Connection, name: str, value: Any) -> None:
    delete_rows(connection, settings.c.name, [name])
    insert_rows(connection, settings, [{"name": name, "value": value}])
