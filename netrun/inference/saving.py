"""Writes predictions into a folder."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np

from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_write
from netrun.inference.results import Prediction


class Saver:
    """Names each file after its record, as `cat/1.predicted.jpg`, so that it replaces no input."""

    def __init__(self, folder: Path) -> None:
        self._folder = _made(folder)
        self.files: dict[Path, None] = {}
        """Those written so far, in their order."""

    def save(self, prediction: Prediction) -> Prediction:
        """Write the annotated picture, and the arrays that it does not show exactly."""
        content = prediction.record.content
        is_photo = isinstance(content, Path) and content.suffix.lower() in (".jpg", ".jpeg")
        has_marks = bool(prediction.classes) or prediction.boxes is not None
        if prediction.picture is not None or (has_marks and prediction.record.is_picture):
            is_lossy = is_photo and prediction.picture is None
            prediction.save(self._new_path(prediction, ".jpg" if is_lossy else ".png"))
        if prediction.values or prediction.label_map is not None:
            _write_arrays(prediction.outputs, self._new_path(prediction, ".npz"))
        return prediction

    def _new_path(self, prediction: Prediction, suffix: str) -> Path:
        stem = self._folder / prediction.record.short_name
        stems = itertools.chain([str(stem)], (f"{stem}-{n}" for n in itertools.count(2)))
        paths = (Path(f"{name}.predicted{suffix}") for name in stems)
        path = next(path for path in paths if path not in self.files)
        _made(path.parent)
        self.files[path] = None
        return path


def _write_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    import zipfile

    # `np.savez` would take a blob named `file` for its own argument.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise NetrunError(f"cannot make the folder `{folder}`: {error.strerror}") from None
    return folder
