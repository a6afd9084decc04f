"""Packs a folder's files as users' tools would."""

import io
import json
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet


def files_below(folder):
    """{relative path: bytes}, in order of path."""
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: found[name].read_bytes() for name in sorted(found)}


def in_parts(files, count):
    names, size = list(files), -(-len(files) // count)
    return [{n: files[n] for n in names[at : at + size]} for at in range(0, len(names), size)]


def write_tar(path, files, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_zip(path, files, method=zipfile.ZIP_STORED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def write_parquet(path, column, files, classes=None, row_group_size=4):
    """In the Hugging Face layout. With `classes`, each file's folder is its label."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = {column: [{"bytes": data, "path": name} for name, data in files.items()]}
    features = {}
    if classes:
        table["label"] = [classes.index(name.partition("/")[0]) for name in files]
        features["label"] = {"names": classes, "_type": "ClassLabel"}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.table(table, metadata=metadata), path, row_group_size)
    return path
