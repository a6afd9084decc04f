"""The formats that a corpus is tried with. An earlier one has the first claim on a file."""

from __future__ import annotations

from taskdata.corpus.formats.archives import Archives
from taskdata.corpus.formats.base import Format
from taskdata.corpus.formats.folders import Folders
from taskdata.corpus.formats.parquet import Parquet
from taskdata.corpus.formats.text import TextArchives, TextFiles

#: Those that serve every modality. A new format goes here.
SHARED_FORMATS: list[type[Format]] = [Parquet]


def file_formats() -> list[Format]:
    """The audio dataset adds `FairseqManifests`, which has keys of its own."""
    return [Folders(), Archives(), *(format_() for format_ in SHARED_FORMATS)]


def text_formats() -> list[Format]:
    return [*(format_() for format_ in SHARED_FORMATS), TextFiles(), TextArchives()]
