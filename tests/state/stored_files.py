"""Access to the archives in tests/data, which contain the files written by each release."""

import io
import zipfile

import numpy as np
from support import ROOT

import fastopt


def get_archive_path(version):
    return ROOT / "tests" / "data" / f"version_{version}.zip"


def open_stored_file(version, name):
    with zipfile.ZipFile(get_archive_path(version)) as archive:
        return io.BytesIO(archive.read(name))


def add_stored_files(contents_by_name):
    """Add the missing files to the archive of the installed format version."""
    path = get_archive_path(int(fastopt.SGD().state_dict()["format_version"]))
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents_by_name.items():
            if name not in archive.namelist():
                archive.writestr(name, content)


def serialize_arrays(arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()
