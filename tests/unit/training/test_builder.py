import errno
import os
import shutil

import pytest

from mentionflow.errors import SettingsError
from mentionflow.training.builder import copy_model

FILE_NAMES = ("model.json", "pos.safetensors", "ner/config.json")


def write_model(directory, content):
    (directory / "ner").mkdir(parents=True)
    for name in FILE_NAMES:
        (directory / name).write_text(content)
    return directory


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


def test_copy_model_full_disk_keeps_existing_model(tmp_path, monkeypatch):
    new, existing = write_model(tmp_path / "new", "new"), write_model(tmp_path / "existing", "old")
    copy_file = shutil.copyfile

    def copy_until_full(source, destination, **options):
        if str(destination).endswith("pos.safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return copy_file(source, destination, **options)

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    with pytest.raises(SettingsError, match="No space"):
        copy_model(new, existing)
    assert read_files(existing) == dict.fromkeys(FILE_NAMES, "old")


def test_copy_model_keeps_other_files_and_link_targets(tmp_path):
    base = write_model(tmp_path / "base", "base")
    output_directory = shutil.copytree(base, tmp_path / "output", copy_function=os.symlink)
    (output_directory / "notes.txt").write_text("notes")
    copy_model(write_model(tmp_path / "new", "new"), output_directory)
    assert read_files(output_directory) == dict.fromkeys(FILE_NAMES, "new") | {"notes.txt": "notes"}
    assert read_files(base) == dict.fromkeys(FILE_NAMES, "base")
