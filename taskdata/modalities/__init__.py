"""The built-in modalities: each one's formats, dataset and task."""

from enum import Enum


class Modality(str, Enum):
    """The built-in values of a batch's `mode`. Plugins add other strings."""

    AUDIO = "audio"
    IMAGE = "image"
    TEXT = "text"

    def __str__(self) -> str:
        return self.value
