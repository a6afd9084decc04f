"""fairseq 0.12, on Python 3.10."""

import numpy as np
import torch
from fairseq import data
from fairseq.data.audio.multi_modality_dataset import ModalityDatasetItem, MultiModalityDataset
from fairseq.data.audio.raw_audio_dataset import FileAudioDataset, RawAudioDataset
from fairseq.data.iterators import GroupedEpochBatchIterator
from fairseq.tasks.masked_lm import MaskedLMConfig, MaskedLMTask

from benchmarks.contestants import work

torch.set_num_threads(1)


class Mixed(MultiModalityDataset):
    def ordered_indices(self):
        """0.12 fails on a single source. Its main branch does not."""
        return [dataset.ordered_indices() for dataset in self.datasets]


class Sized(RawAudioDataset):
    def __init__(self, sizes):
        super().__init__(work.RATE, max_sample_size=work.MAX_SAMPLES)
        self.sizes = sizes

    def filter_indices_by_size(self, indices, max_sizes):
        """As on the main branch. 0.12 would take twice as long, and flatter us."""
        return indices, []

    def __getitem__(self, index):
        return index

    def collater(self, samples):
        return {"net_input": {}}


def planning(count):
    sized = Sized(work.speech_like_sizes(count))
    meter = work.Meter()
    dataset = Mixed([ModalityDatasetItem("audio", sized, (np.inf, np.inf), work.MAX_TOKENS)])
    samplers = dataset.get_batch_samplers([1], 1, 1)
    iterator = GroupedEpochBatchIterator(dataset, dataset.collater, samplers, epoch=1)
    next(iterator.next_epoch_itr())
    meter.lap("first batch")
    next(iterator._get_iterator_for_epoch(2, shuffle=True))
    meter.lap("later epoch")
    return meter.figures


def _epochs(dataset, workers, **limits):
    batches = dataset.batch_by_size(dataset.ordered_indices(), **limits)
    iterator = data.EpochBatchIterator(dataset, dataset.collater, batches, num_workers=workers)
    while True:
        yield from iterator.next_epoch_itr()


def speech(folder, workers):
    sizes = {"max_sample_size": work.MAX_SAMPLES, "min_sample_size": work.MIN_SAMPLES}
    dataset = FileAudioDataset(f"{folder}/train.tsv", work.RATE, normalize=True, **sizes)
    batches = _epochs(dataset, workers, max_tokens=work.MAX_TOKENS)
    return (batch["net_input"]["source"].numel() / work.RATE for batch in batches)


def text(folder, workers, masked):
    """0.12 has no skip_masking. Its stand-in is the same task with the masking step bypassed."""
    if not masked:
        data.MaskTokensDataset.__getitem__ = lambda self, index: self.dataset[index]
    task = MaskedLMTask.setup_task(
        MaskedLMConfig(data=folder, tokens_per_sample=work.TEXT_BLOCK, seed=1)
    )
    task.load_dataset("train")
    batches = _epochs(task.dataset("train"), workers, max_sentences=work.TEXT_BATCH)
    return (int(batch["ntokens"]) for batch in batches)
