"""Reads sources as people save them: the one layer between users' files and every command."""

from rtd_jax.data.reading.digest import describe_sources
from rtd_jax.data.reading.documents import read_documents, read_texts
from rtd_jax.data.reading.log import Origin, ReadLog
from rtd_jax.data.reading.passages import Passage
from rtd_jax.data.reading.readers import format_of, read_json_values, read_lines, read_table
from rtd_jax.data.reading.table import Record, Table

__all__ = [
    "Origin",
    "Passage",
    "ReadLog",
    "Record",
    "Table",
    "describe_sources",
    "format_of",
    "read_documents",
    "read_json_values",
    "read_lines",
    "read_table",
    "read_texts",
]
