"""The weights file format: named arrays and a JSON header in a safetensors file. Nothing is unpickled."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file


@dataclass(frozen=True)
class Weights:
    """The contents of one weights file.

    Attributes:
        header: JSON-serializable metadata, such as labels and feature names.
        arrays: The tensors by name. The name `header` is reserved.
    """

    header: dict[str, Any]
    arrays: dict[str, NDArray[Any]]

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the weights from `path`."""
        arrays = load_file(path)
        return cls(orjson.loads(arrays.pop("header").tobytes()), arrays)

    def save(self, path: Path) -> None:
        """Write the weights to `path`, readable by all users."""
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        save_file({"header": np.frombuffer(orjson.dumps(self.header), np.uint8), **arrays}, path)
        path.chmod(0o644)  # safetensors creates files with mode 0600, but a worker may run as another user.
