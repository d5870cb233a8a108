"""Writing tables, piece by piece, to a file that appears whole or not at all."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dtrain.errors import InputError
from dtrain.system.atomic import replacing

_FORMULA = r"^(\s*[-+=@]|[\t\r])"
_NUMBER = r"^\s*[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?\s*$"


@contextmanager
def table_writer(destination: str) -> Iterator[Callable[[pa.Table], None]]:
    """The format follows the name: Parquet, TSV or CSV, perhaps compressed. "-" is CSV on stdout."""
    suffixes = Path(destination.lower()).suffixes
    if suffixes[-1:] in ([".xlsx"], [".json"], [".ubj"], [".zip"], [".xz"]):
        raise InputError(f"Can't write {destination}: the output must be .csv, .tsv or .parquet.")
    parquet = suffixes[-1:] in ([".parquet"], [".pq"])
    with ExitStack() as stack:
        sink: Any = sys.stdout.buffer
        if destination != "-":
            sink = stack.enter_context(pa.output_stream(stack.enter_context(replacing(destination))))
        writer, schema = None, None

        def write(table: pa.Table) -> None:
            nonlocal writer, schema
            table = table if parquet else _defused(table)
            if writer is None:
                schema = table.schema
                writer = stack.enter_context(_open(sink, schema, parquet, "\t" if ".tsv" in suffixes else ","))
            try:
                writer.write_table(table.cast(schema))
            except pa.ArrowException as error:
                raise InputError(f"Can't write a kept column to {destination}: {error}") from None

        yield write


def _open(sink: Any, schema: pa.Schema, parquet: bool, separator: str) -> Any:
    if parquet:
        import pyarrow.parquet as pq

        return pq.ParquetWriter(sink, schema)
    plain = all(name.replace("_", "").replace(".", "").isalnum() for name in schema.names)
    options = pyarrow.csv.WriteOptions(delimiter=separator, quoting_header="none" if plain else "needed")
    try:
        return pyarrow.csv.CSVWriter(sink, schema, write_options=options)
    except pa.ArrowException as error:
        raise InputError(f"A kept column can't be written as text ({error}). Write Parquet instead.") from None


def _defused(table: pa.Table) -> pa.Table:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""

    def defuse(column: Any) -> Any:
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if kind not in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()):
            return column
        text = column.cast(pa.string())
        risky = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
        return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)

    return pa.table([defuse(column) for column in table.columns], defuse(pa.array(table.column_names)).to_pylist())
