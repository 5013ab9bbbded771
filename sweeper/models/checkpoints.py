"""Reads and regroups a model's safetensors files as bytes, which takes neither torch nor the model's memory."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

INDEX_FILE = "model.safetensors.index.json"
_LENGTH_BYTES = 8  # a file starts with the length of its header


@dataclass(frozen=True)
class StoredTensor:
    """Says where one tensor's bytes lie in a safetensors file."""

    file: Path
    start: int
    size: int  # in bytes
    dtype: str
    shape: list[int]

    def read(self) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size)


def tensors_in(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of all of a model's shards, by name."""
    tensors = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            offset = _LENGTH_BYTES + length + start
            tensors[name] = StoredTensor(
                path, start=offset, size=end - start, dtype=entry["dtype"], shape=entry["shape"]
            )
    return tensors


def rewrite(folder: Path, tensors: Mapping[str, StoredTensor]) -> None:
    """Makes `tensors` the model in `folder`, with one shard for each file that they come from."""
    outdated = set(folder.glob("model*.safetensors"))
    sources = sorted({tensor.file for tensor in tensors.values()})
    shard_of: dict[str, str] = {}
    for number, source in enumerate(sources, 1):
        shard = f"model-{number:05}-of-{len(sources):05}.safetensors"
        members = {name: tensor for name, tensor in tensors.items() if tensor.file == source}
        _write_shard(folder / f"{shard}.partial", members)
        shard_of |= dict.fromkeys(members, shard)
        if source in outdated:
            source.unlink()
    for shard in set(shard_of.values()):
        (folder / f"{shard}.partial").rename(folder / shard)
    total_size = sum(tensor.size for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": shard_of}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _write_shard(path: Path, tensors: Mapping[str, StoredTensor]) -> None:
    in_order = sorted(tensors.items(), key=lambda item: item[1].start)  # their order keeps wide types aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in in_order:
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.size]}
        end += tensor.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)  # so that the tensors start at a multiple of 8
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for _, tensor in in_order:
            file.write(tensor.read())
