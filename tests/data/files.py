"""Writes rows as datasets ship: compressed, in Arrow's formats, and as `save_to_disk` does."""

import bz2
import gzip
import json
import lzma
import sys

import pyarrow

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def zstd_compress(data):
    """With a checksum, as the `zstd` program writes."""
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


COMPRESSORS = {
    ".gz": lambda data: gzip.compress(data, mtime=0),
    ".zst": zstd_compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".bz2": lambda data: bz2.compress(data, 1),
}


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def arrow_bytes(rows, new_writer=pyarrow.ipc.new_stream, batch_rows=2):
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
    sink = pyarrow.BufferOutputStream()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table, batch_rows)
    return sink.getvalue().to_pybytes()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def save_to_disk(folder, *shards):
    """The shards' names sort against their order, which only state.json gives."""
    files = {f"data-{9 - n}.arrow": arrow_bytes(rows) for n, rows in enumerate(shards)}
    state = {"_data_files": [{"filename": name} for name in files], "_split": None}
    return write_files(folder, files | {"state.json": json.dumps(state), "dataset_info.json": "{}"})


def compressed_shards(folder, rows):
    """A download: one shard in each kind of compression, among files that are no data."""
    size = -(-len(rows) // len(COMPRESSORS))
    files = {
        f"data/part-{n}.jsonl{suffix}": compress(json_lines(rows[n * size : (n + 1) * size]))
        for n, (suffix, compress) in enumerate(COMPRESSORS.items())
    }
    return write_files(folder, files | {"README.md": "# Rows", ".gitattributes": "* -text"})
