"""Partitions: ranges of one group's replicates, each stored as one Parquet file."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxsurvey.simulation.storage.checksums import (
    build_damage_error,
    decode_table,
    encode_table,
)
from jaxsurvey.simulation.summary import (
    STATUS,
    STORED,
    Columns,
    Summary,
    get_shapes,
    list_details,
    pack_moments,
    unpack_moments,
)

_INDEX_COLUMNS = ("scenario_id", "estimator", "replicate")
_MOMENTS_KEY = b"jaxsurvey.tally"
_ERRORS_KEY, _FIRST_ROWS_KEY = b"jaxsurvey.errors", b"jaxsurvey.first_rows"


class Partition(NamedTuple):
    """Replicates `start` to `stop`, exclusive, of the group with index `group`."""

    group: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def split(self, length: int) -> Iterator[Partition]:
        """Split at the multiples of `length`."""
        for first in range(self.start - self.start % length, self.stop, length):
            start, stop = max(first, self.start), min(first + length, self.stop)
            yield Partition(self.group, start, stop)


def find_gaps(whole: Partition, finished: Iterable[Partition]) -> Iterator[Partition]:
    """Yield the ranges of `whole` that the sorted `finished` do not cover."""
    position = whole.start
    for _, start, stop in [*finished, Partition(whole.group, whole.stop, whole.stop)]:
        if start > position:
            yield Partition(whole.group, position, start)
        position = stop


def build_table(
    columns: Columns, first_scenario: int, estimators: Sequence[str], start: int
) -> pa.Table:
    """Build a row for each scenario, estimator and replicate."""
    shape = columns["estimate"].shape

    def build_index(axis: int, first: int) -> np.ndarray:
        values = np.arange(first, first + shape[axis], dtype=np.int32)
        others = tuple(other for other in range(3) if other != axis)
        return np.broadcast_to(np.expand_dims(values, others), shape).ravel()

    arrays = {
        "scenario_id": pa.array(build_index(0, first_scenario)),
        "estimator": pa.DictionaryArray.from_arrays(
            build_index(1, 0), list(estimators), safe=False
        ),
        "replicate": pa.array(build_index(2, start)),
        **{n: pa.array(columns[n].ravel()) for n in (*STORED, STATUS) if n in columns},
    }
    for name in list_details(columns):
        for k in range(columns[name].shape[2]):
            arrays[f"{name}_{k + 1}"] = pa.array(columns[name][:, :, k].ravel())
    fields = [
        pa.field(name, array.type, nullable=False) for name, array in arrays.items()
    ]
    return pa.table(list(arrays.values()), schema=pa.schema(fields))


def _encode_array(values: np.ndarray) -> bytes:
    return base64.b64encode(np.ascontiguousarray(values, "<f8").ravel().data)


def _decode_array(text: bytes) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f8")


def encode_partition(table: pa.Table, summary: Summary) -> pa.Buffer:
    """Serialise the rows, with their summary in the footer."""
    shapes = json.dumps(get_shapes(summary.moments)).encode()
    text = shapes + b"\n" + _encode_array(pack_moments(summary.moments))
    metadata = {_MOMENTS_KEY: b"%d\n%b" % (zlib.crc32(text), text)}
    if summary.errors and not len(table):
        metadata[_ERRORS_KEY] = _encode_array(np.concatenate(summary.errors, -1))
    if summary.first_rows is not None:
        metadata[_FIRST_ROWS_KEY] = _encode_array(summary.first_rows)
    # Random doubles do not compress, and trying would cost more than simulating them.
    repetitive = ("scenario_id", "replicate", "truth", STATUS)
    return encode_table(
        table,
        metadata,
        compression={
            name: "lz4" if name in repetitive else "none" for name in table.schema.names
        },
        use_dictionary=["estimator"],
        write_statistics=False,
        write_batch_size=1 << 16,
    )


def decode_partition(
    source: Path | pa.Buffer, partition: Partition, median_count: int = 0
) -> tuple[pa.Table, Summary]:
    """Read and verify a partition. Keep the errors below index `median_count`."""
    table, metadata = decode_table(source)
    try:
        checksum, _, text = metadata[_MOMENTS_KEY].partition(b"\n")
        if int(checksum) != zlib.crc32(text):
            raise ValueError("its moments fail their checksum")
        shapes, _, values = text.partition(b"\n")
        moments = unpack_moments(_decode_array(values), json.loads(shapes))
        shape, errors, first_rows = moments["error"].size.shape, (), None
        if len(table):
            _check_rows(table, partition, shape)
            if partition.start < median_count:
                error = table["estimate"].to_numpy() - table["truth"].to_numpy()
                error = error.reshape(*shape, -1)[..., : median_count - partition.start]
                errors = (error.copy(),)
        elif _ERRORS_KEY in metadata:
            errors = (_decode_array(metadata[_ERRORS_KEY]).reshape(*shape, -1),)
        if _FIRST_ROWS_KEY in metadata:
            first_rows = _decode_array(metadata[_FIRST_ROWS_KEY])
            first_rows = first_rows.reshape(len(STORED), *shape, -1)
    except (ValueError, KeyError) as error:
        raise build_damage_error(source, error) from None
    return table, Summary(moments, errors, first_rows)


def _check_rows(table: pa.Table, partition: Partition, shape: tuple[int, ...]) -> None:
    """The file's name is outside its checksum, as is the footer of an older file."""
    expected_names = [*_INDEX_COLUMNS, *STORED]
    if table.schema.names[: len(expected_names)] != expected_names or any(
        table[name].type != pa.float64() for name in STORED
    ):
        raise ValueError("its columns are not those of a partition")
    expected = np.tile(np.arange(partition.start, partition.stop), np.prod(shape))
    if not np.array_equal(table["replicate"].to_numpy(), expected):
        raise ValueError("its replicates are not those that its name gives")
