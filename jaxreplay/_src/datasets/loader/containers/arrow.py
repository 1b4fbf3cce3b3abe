"""Lists the columns of a Parquet file, an Arrow file or stream, or an Arrow table."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxreplay._src.archive.npy import Budget
from jaxreplay._src.datasets.common import Listing
from jaxreplay._src.datasets.loader.containers.values import MEDIA, as_array

_WIDTHS = {"BOOLEAN": 1, "UINT_8": 1, "INT_8": 1, "INT32": 4, "FLOAT": 4}  # Others take up to 8.


def _to_numpy(array: Any) -> np.ndarray:
    """Nested lists become axes. Nulls, and lists that differ in length, give arrays of objects."""
    if array.null_count:
        return np.empty(len(array), object)
    if hasattr(array, "storage"):  # An extension type, of which only tensors know their shape.
        return getattr(array, "to_numpy_ndarray", lambda: _to_numpy(array.storage))()
    if hasattr(array, "dictionary"):
        return _to_numpy(array.dictionary)[array.indices.to_numpy()]
    if not hasattr(array.type, "value_type"):
        return array.to_numpy(zero_copy_only=False)
    values, lengths = _to_numpy(array.flatten()), array.value_lengths().to_numpy()
    if (lengths != lengths[:1]).any():
        return np.fromiter(np.split(values, np.cumsum(lengths[:-1])), object)
    return values.reshape(len(array), lengths.max(initial=0), *values.shape[1:])


def list_columns(schema: Any, read_column: Callable[[str], Any], budget: Budget) -> Listing:
    read_column = functools.lru_cache(1)(read_column)  # For the members of a struct.

    def read(path: tuple[str, ...], members: set[str]) -> np.ndarray:
        column = read_column(path[0])
        for name in (*path[1:], *members & {"bytes"}):
            column = column.flatten()[column.type.get_field_index(name)]
        arrays = [*map(_to_numpy, [*filter(len, column.chunks)] or [column.combine_chunks()])]
        if len({array.shape[1:] for array in arrays}) > 1:
            return np.fromiter((row for array in arrays for row in array), object)
        array = np.concatenate(arrays)
        return as_array(path[-1], [*array], budget) if bytes in map(type, array[:1]) else array

    def walk(fields: Any, *prefix: str) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
        for field in fields:
            path, is_struct = (*prefix, field.name), hasattr(field.type, "get_field_index")
            members = {member.name for member in field.type} if is_struct else set()
            if members and members not in MEDIA:
                yield from walk(field.type, *path)
            elif not field.name.startswith("__index_level_"):  # The index that pandas adds.
                yield "/".join(path), functools.partial(read, path, members)

    return dict(walk(schema))


def list_parquet(pa: Any, source: Any, path: object, budget: Budget) -> Listing:
    import pyarrow.parquet as pq

    def read(name: str) -> Any:
        for i in (i for i, keys in enumerate(file.reader.column_paths) if keys[0] == name):
            column = meta.schema.column(i)
            width = _WIDTHS.get(column.converted_type, _WIDTHS.get(column.physical_type, 8))
            for chunk in (meta.row_group(group).column(i) for group in groups):
                size = max(chunk.num_values * width, chunk.total_uncompressed_size * (i in texts))
                budget.spend(f"`{name}` in {path}", (size,), np.uint8)
        # Decoding takes many times the memory of its result, so do it a few rows at a time.
        chunks = [x.column(name) for i in groups for x in file.iter_batches(1024, [i], [name])]
        return pa.chunked_array(chunks, file.schema_arrow.field(name).type)

    groups = range((meta := pq.read_metadata(source)).num_row_groups)
    # As dictionaries, bytes that are repeated take no more memory than the header says.
    texts = [i for i, column in enumerate(meta.schema) if column.physical_type == "BYTE_ARRAY"]
    file = pq.ParquetFile(source, read_dictionary=texts, page_checksum_verification=True)
    return list_columns(file.schema_arrow, read, budget)


def list_ipc(pa: Any, source: Any, path: object, budget: Budget) -> Listing:
    def read(name: str) -> Any:
        only = pa.ipc.IpcReadOptions(included_fields=[schema.names.index(name)])
        reader, chunks = open_reader(contents, options=only), []
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            batch.validate(full=True)
            budget.spend(f"`{name}` in {path}", (batch.nbytes,), np.uint8)
            chunks.append(batch.column(0))
        return pa.chunked_array(chunks, schema.field(name).type)

    is_file = (contents := source.read_buffer())[:6].to_pybytes() == b"ARROW1"
    open_reader = pa.ipc.open_file if is_file else pa.ipc.open_stream
    return list_columns(schema := open_reader(contents).schema, read, budget)
