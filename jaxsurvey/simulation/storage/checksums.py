"""Parquet files that carry a checksum of all their bytes, footer included."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxsurvey.core.errors import SurveyError

_KEY, _PREFIX, _PLACEHOLDER = b"jaxsurvey.checksum", b"file-crc32:", b"00000000"


def build_damage_error(source: object, reason: object) -> SurveyError:
    return SurveyError(
        f"{source} is missing or damaged ({reason}). Run the study again to repair it."
    )


def _locate_checksum(content: memoryview) -> int | None:
    """Return the index of the checksum's digits, which are in the footer."""
    footer_start = max(len(content) - 8 - int.from_bytes(content[-8:-4], "little"), 0)
    index = bytes(content[footer_start:]).rfind(_PREFIX)
    return None if index < 0 else footer_start + index + len(_PREFIX)


def _compute_checksum(content: memoryview, index: int) -> bytes:
    before, after = content[:index], content[index + len(_PLACEHOLDER) :]
    return b"%08x" % zlib.crc32(after, zlib.crc32(before))


def encode_table(
    table: pa.Table, metadata: Mapping[bytes, bytes], **options: Any
) -> pa.Buffer:
    """Serialise `table`. `options` are those of `pyarrow.parquet.ParquetWriter`."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({**metadata, _KEY: _PREFIX + _PLACEHOLDER})
    buffer = sink.getvalue()
    content = memoryview(buffer).cast("B")
    index = _locate_checksum(content)
    assert index is not None
    content[index : index + len(_PLACEHOLDER)] = _compute_checksum(content, index)
    return buffer


def decode_table(source: Path | pa.Buffer) -> tuple[pa.Table, dict[bytes, bytes]]:
    """Read a table and its metadata. Older files have only their pages' checksums."""
    try:
        buffer = (
            pa.py_buffer(source.read_bytes()) if isinstance(source, Path) else source
        )
        content = memoryview(buffer).cast("B")
        if (index := _locate_checksum(content)) is not None:
            expected = content[index : index + len(_PLACEHOLDER)]
            if _compute_checksum(content, index) != expected:
                raise ValueError("it fails its checksum")
        with pq.ParquetFile(buffer, page_checksum_verification=True) as file:
            metadata = file.metadata.metadata or {}
            if index is None and _KEY in metadata:
                raise ValueError("its checksum is unreadable")
            return file.read(use_threads=False), metadata
    except (OSError, pa.ArrowException, ValueError) as error:
        raise build_damage_error(source, error) from None
