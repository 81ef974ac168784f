"""Rows from parquet and Arrow files. Unused columns, nested ones too, are never read."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gitfs.errors import InvalidInput
from gitfs.tasks.layout import NESTED, Layout, Row

_PARQUET, _ARROW_FILE, _ARROW_STREAM = MAGICS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
BATCH_ROWS = 512


def needed(schema: Any, layout: Layout) -> list[tuple[str, ...]]:
    """The path of each column of an Arrow schema that resolving reads."""
    paths = list(_paths(schema, layout))
    if not paths:
        raise InvalidInput(
            f"none of the columns {schema.names[:12]} is instance_id, repo or base_commit; "
            "name them with --column FIELD=NAME"
        )
    if {layout.field(path[-1]) for path in paths} & {"use_patch", NESTED}:
        return paths
    return [path for path in paths if layout.field(path[-1]) != "patch"]


def _paths(columns: Iterable[Any], layout: Layout) -> Iterator[tuple[str, ...]]:
    import pyarrow

    for column in columns:
        field = layout.field(column.name)
        if field == NESTED and pyarrow.types.is_struct(column.type):
            yield from ((column.name, *path) for path in _paths(column.type, layout))
        elif field:
            yield (column.name,)


def table_rows(table: Any, layout: Layout) -> Iterator[Row]:
    """The rows of an Arrow table or record batch."""
    import pyarrow.compute

    paths = needed(table.schema, layout)
    for offset in range(0, len(table), BATCH_ROWS):
        part = table.slice(offset, BATCH_ROWS)
        rows: list[dict[str, Any]] = [{} for _ in range(len(part))]
        for path in paths:
            column = part[path[0]]
            if path[1:]:
                column = pyarrow.compute.struct_field(column, list(path[1:]))
            for row, value in zip(rows, column.to_pylist(), strict=True):
                for name in path[:-1]:
                    row = row.setdefault(name, {})
                row[path[-1]] = value
        has_text_rows = any(layout.field(path[-1]) == NESTED for path in paths)
        yield from map(layout.trim, rows) if has_text_rows else rows


def file_rows(path: Path, head: bytes, layout: Layout) -> Iterator[Row]:
    import pyarrow

    try:
        for batch in _parquet(path, layout) if head.startswith(_PARQUET) else _arrow(path, head):
            yield from table_rows(batch, layout)
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        cause = " ".join(str(error).split())
        raise InvalidInput(f"cannot read {path}: {cause}; copy or export it again") from error


def _parquet(path: Path, layout: Layout) -> Iterator[Any]:
    import pyarrow.parquet

    with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20) as file:
        columns = [".".join(column) for column in needed(file.schema_arrow, layout)]
        yield from file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)


def _arrow(path: Path, head: bytes) -> Iterator[Any]:
    import pyarrow

    with pyarrow.memory_map(str(path)) as mapped:
        if head.startswith(_ARROW_FILE):
            reader = pyarrow.ipc.open_file(mapped)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(mapped)
