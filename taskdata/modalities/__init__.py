"""The built-in modalities: each one's formats, dataset and task."""

from enum import Enum


class Modality(str, Enum):
    """The built-in values of `batch["net_input"]["mode"]`, which picks the model's encoder.

    Each member equals its string. A plugin's modality is any other string.

    Attributes:
        AUDIO: Waveforms, of the shape (rows, samples).
        IMAGE: Images, of the shape (rows, 3, height, width).
        TEXT: Token ids, of the shape (rows, tokens).
    """

    AUDIO = "audio"
    IMAGE = "image"
    TEXT = "text"

    def __str__(self) -> str:
        return self.value
