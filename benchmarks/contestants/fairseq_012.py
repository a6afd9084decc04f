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


class Unmasked(data.BaseWrapperDataset):
    """Stands in for skip_masking, which 0.12 lacks, with the work that main does for a block."""

    def __init__(self, blocks, mask_id):
        super().__init__(blocks)
        self.mask_id = mask_id

    def __getitem__(self, index):
        np.random.default_rng(index)  # Made before main finds that it has no use for it.
        block = self.dataset[index]
        assert self.mask_id not in block
        return block.clone()


class NothingPadded(data.BaseWrapperDataset):
    def __getitem__(self, index):
        return torch.zeros(len(self.dataset[index]), dtype=torch.bool)

    def collater(self, samples):
        return data.data_utils.collate_tokens(samples, True)


def _for_data2vec(task):
    blocks = task.dataset("train").dataset.defn["net_input.src_tokens"].dataset.dataset.dataset
    source = data.LRUCacheDataset(Unmasked(blocks, task.mask_idx))
    inputs = {
        "source": data.RightPadDataset(source, task.dictionary.pad()),
        "padding_mask": NothingPadded(source),
    }
    parts = {
        "id": data.IdDataset(),
        "net_input": inputs,
        "ntokens": data.NumelDataset(source, True),
    }
    order = [np.random.permutation(len(source))]
    return data.SortDataset(data.NestedDictionaryDataset(parts, [source.sizes]), order)


def text(folder, workers, masked):
    task = MaskedLMTask.setup_task(
        MaskedLMConfig(data=folder, tokens_per_sample=work.TEXT_BLOCK, seed=1)
    )
    task.load_dataset("train")
    dataset = task.dataset("train") if masked else _for_data2vec(task)
    batches = _epochs(dataset, workers, max_sentences=work.TEXT_BATCH)
    return (int(batch["ntokens"]) for batch in batches)
