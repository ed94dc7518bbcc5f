"""Rows of a v2 Parquet file, frame by frame, whatever their order in the file.

A segment's range images take gigabytes once decoded, and Parquet cannot seek to a row. So each file is read
once, a row at a time, and a row that comes before its frame's turn waits in a temporary file.
"""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from data_modules.sources.waymo.records import reading

TIMESTAMP = "key.frame_timestamp_micros"
_BUFFER_BYTES = 2**20  # without a buffer, pyarrow loads a row group whole
_WAITING = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


def _open(path: Path, columns: Sequence[str]) -> pq.ParquetFile:
    file = pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
    if missing := [name for name in columns if name not in file.schema_arrow.names]:
        raise ValueError(f"it has no column {missing[0]}")
    return file


def read_columns(path: Path, columns: Sequence[str]) -> list[tuple]:
    """A small file's rows, as tuples of Python values."""
    with reading(path), _open(path, columns) as file:
        table = file.read(columns, use_threads=False)
        return list(zip(*(table[name].to_pylist() for name in columns), strict=True))


def read_timestamps(path: Path) -> list[int]:
    with reading(path):
        return [int(timestamp) for (timestamp,) in read_columns(path, [TIMESTAMP])]


def rows_by_frame(
    path: Path, columns: Sequence[str], timestamps_us: Sequence[int]
) -> Iterator[list[pa.RecordBatch]]:
    """For each of `timestamps_us` in turn, its rows: batches of one row each."""
    in_file = read_timestamps(path)
    counts, wanted = Counter(in_file), set(timestamps_us)
    waiting: dict[int, list[tuple[int, int]]] = defaultdict(list)  # offsets and sizes in `spill`
    with reading(path), _open(path, columns) as file, tempfile.TemporaryFile() as spill:
        stream = zip(in_file, file.iter_batches(1, columns=columns, use_threads=False), strict=True)
        for timestamp in timestamps_us:
            rows = []
            for offset, size in waiting.pop(timestamp, []):
                spill.seek(offset)
                rows.append(pa.ipc.open_stream(spill.read(size)).read_next_batch())
            while len(rows) < counts[timestamp]:
                row_timestamp, row = next(stream)
                if row_timestamp == timestamp:
                    rows.append(row)
                elif row_timestamp in wanted:
                    offset = spill.seek(0, 2)
                    with pa.ipc.new_stream(spill, row.schema, options=_WAITING) as writer:
                        writer.write_batch(row)
                    waiting[row_timestamp].append((offset, spill.tell() - offset))
            yield rows
