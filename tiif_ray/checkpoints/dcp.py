"""A torch distributed checkpoint, read whole in one process."""

import pickle
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from tiif_ray.errors import ModelError

_ALLOWED_GLOBALS = {
    (value.__module__, value.__name__): value
    for value in (
        _StorageInfo,
        metadata._MEM_FORMAT_ENCODING,
        metadata.BytesStorageMetadata,
        metadata.ChunkStorageMetadata,
        metadata.Metadata,
        metadata.MetadataIndex,
        metadata.StorageMeta,
        metadata.TensorProperties,
        metadata.TensorStorageMetadata,
        torch.serialization._get_layout,
        torch.Size,
    )
}


class _RestrictedUnpickler(pickle.Unpickler):
    """torch reads `.metadata` as an unrestricted pickle. This allows only its own types."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePosixPath
        if (module, name) not in _ALLOWED_GLOBALS:
            raise ModelError(
                f".metadata holds a pickled {module}.{name}, which could run arbitrary code. "
                "If you trust the checkpoint, set allow_pickle: true."
            )
        return _ALLOWED_GLOBALS[module, name]


class DistributedCheckpoint:
    def __init__(self, directory: Path, allow_pickle: bool) -> None:
        self._directory = directory
        unpickler = pickle.Unpickler if allow_pickle else _RestrictedUnpickler
        with (directory / ".metadata").open("rb") as file:
            self._metadata = unpickler(file).load()
        self.tensors = {
            key: description
            for key, description in self._metadata.state_dict_metadata.items()
            if isinstance(description, metadata.TensorStorageMetadata)
        }

    def read(self, keys: Iterable[str], *, meta: bool = False) -> dict[str, torch.Tensor]:
        state = {
            key: torch.empty(
                self.tensors[key].size,
                dtype=self.tensors[key].properties.dtype,
                device="meta" if meta else "cpu",
            )
            for key in keys
        }
        if meta:
            return state
        # The steps of dcp.load, which would unpickle the metadata again.
        reader, planner = FileSystemReader(self._directory), DefaultLoadPlanner(False, False)
        planner.set_up_planner(state, self._metadata, True)
        reader.set_up_storage_reader(self._metadata, True)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return state
