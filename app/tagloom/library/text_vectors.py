"""The text tower's vectors for the phrases of terms. They outlive an edition, so that the next one reuses them."""

from collections.abc import Iterable, Mapping

import numpy as np
from sqlalchemy import Connection, select

from tagloom.arrays import FloatArray
from tagloom.atomic_io import compute_checksum
from tagloom.library.database import delete_rows, insert_rows, is_in
from tagloom.library.schema import text_vectors

_CHECKSUM_LENGTH = 32


def read_text_vectors(connection: Connection, tower_key: str, phrases: Iterable[str]) -> dict[str, FloatArray]:
    phrase_by_checksum = _index_phrases(tower_key, phrases)
    rows = connection.execute(select(text_vectors).where(is_in(text_vectors.c.checksum, phrase_by_checksum)))
    return {phrase_by_checksum[checksum]: np.frombuffer(vector, "<f2") for checksum, vector in rows}


def store_text_vectors(connection: Connection, tower_key: str, vectors: Mapping[str, FloatArray]) -> None:
    phrase_by_checksum = _index_phrases(tower_key, vectors)
    delete_rows(connection, text_vectors.c.checksum, phrase_by_checksum)
    rows = ((checksum, vectors[phrase].astype("<f2").tobytes()) for checksum, phrase in phrase_by_checksum.items())
    insert_rows(connection, text_vectors, ({"checksum": checksum, "vector": vector} for checksum, vector in rows))


def _index_phrases(tower_key: str, phrases: Iterable[str]) -> dict[str, str]:
    return {compute_checksum(f"{tower_key}\n{phrase}".encode())[:_CHECKSUM_LENGTH]: phrase for phrase in phrases}
