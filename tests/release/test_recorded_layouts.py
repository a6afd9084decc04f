"""Each layout gives the samples, batches and state that were recorded, and that state resumes.

`python -m tests.release.test_recorded_layouts` records the layouts that have no line yet.
"""

import hashlib
import json
import os
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import taskdata
from taskdata.config.load import config_from, read_sources
from tests.release.layouts import LAYOUTS, Site
from tests.support.web import WebServer

RECORD = Path(__file__).with_name("recorded_layouts.json")
SPLITS = ("train", "valid", "test")
TASKS = {
    "audio": ("audio_pretraining", {"normalize": False}),
    "image": ("mae_image_pretraining", {"input_size": 32}),
    "text": ("masked_lm", {"sample_break_mode": "eos", "skip_masking": True}),
    "multimodal": ("multimodal_pretraining", {}),
    "generic": ("generic", {}),
}


class Rows(taskdata.FileDataset):
    """A plugin's dataset, for the files of `layouts.row`."""

    extensions = (".row",)
    class_folders = True

    @staticmethod
    def probe(source):
        return (len(Rows.values_in(source)),)

    @staticmethod
    def values_in(source):
        content = Path(source).read_bytes() if isinstance(source, str) else source.read()
        if not content.startswith(b"ROW"):
            raise ValueError("this is no row")
        return np.frombuffer(content[4:], np.uint8)

    def decode(self, index, source):
        return self.values_in(source)

    def transform(self, loaded, draw):
        return {
            "source": np.stack([np.resize(values, 8) for values in loaded]),
            "lengths": self.headers[draw.ids, 0],
            "chance": draw.uniform(1, "chance"),
            **self.targets(draw.ids),
        }


@cache
def config_of(*overrides):
    """As the commands load it. Many layouts have the same keys."""
    return config_from(read_sources([], overrides))


class Reader:
    """Opens a corpus as a new job would. A key with a dot in it is not the task's."""

    def __init__(self, kind, keys):
        self.kind, self.keys = kind, {"batch_size": 3, **keys}
        self.task, self.datasets = None, {}

    def open(self, split):
        """The split's dataset, and a new iterator over it."""
        if self.kind == "plugin":
            return self._open_plugin(split)
        if self.task is None:
            name, usual = TASKS[self.kind]
            keys = {"_name": name, "dataset.num_workers": 0, **usual, **self.keys}.items()
            overrides = (f"{'task.' * ('.' not in k)}{k}={json.dumps(own)}" for k, own in keys)
            self.task = taskdata.setup_task(config_of(*overrides))
        if split not in self.datasets:
            self.task.load_dataset(subset := self.keys.get(f"dataset.{split}_subset", split))
            self.datasets[split] = self.task.dataset(subset)
        return self.datasets[split], self.task.get_batch_iterator(self.datasets[split])

    def _open_plugin(self, split):
        keys = {name.removeprefix("dataset."): value for name, value in self.keys.items()}
        names = keys.keys() & {key.name for key in fields(taskdata.FileConfig)}
        own = {name: keys.pop(name) for name in names}
        if split not in self.datasets:
            cfg, subset = taskdata.FileConfig(**own), own.get(f"{split}_subset", split)
            self.datasets[split] = Rows(cfg, subset)
        dataset = self.datasets[split]
        batches = taskdata.build_loader(dataset, evaluation=split != "train", num_workers=0, **keys)
        return dataset, batches


@contextmanager
def written(layout, folder):
    """The layout in the working folder, with an empty index cache. Gives its site and keys."""
    root = folder.resolve() / "root"
    root.mkdir()
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("TASKDATA_CACHE", str(folder / "cache"))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.chdir(root)
        url = "$URL"
        if layout.is_served:
            server = stack.enter_context(WebServer(root))
            url, server.has_listings = server.url, layout.is_listed
        layout.write(site := Site(layout.kind, root, url))
        yield site, json.loads(site.fill(json.dumps(layout.keys)))


def contents(batches, is_exact):
    """A digest of all that they hold. Floats that are not exact give weighted sums instead."""
    sums = []

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(entry) for key, entry in sorted(value.items())}
        if isinstance(value, (list, tuple)):
            return list(map(plain, value))
        if not isinstance(value, torch.Tensor):
            return value
        array = value.numpy()
        if is_exact or not value.is_floating_point():
            return str(value.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()
        sums.append(round(float(array.ravel() @ np.cos(np.arange(array.size))), 4))
        return str(value.dtype), array.shape

    return [hashlib.sha256(json.dumps(plain(batches)).encode()).hexdigest()[:12], *sums]


def observe_split(reader, split, site, is_exact):
    dataset, batches = reader.open(split)
    with batches:
        first, state, taken = [], None, max(len(batches) // 2, 1)
        for batch in batches:
            first.append(batch)
            state = batches.state_dict() if len(first) == taken else state
        second = list(batches)
        samples = {}
        for batch in first + second:
            has_labels = "target" in batch and batch["target"].ndim == 1
            labels = batch["target"].tolist() if has_labels else [None] * len(batch["id"])
            rows = zip(batch["id"].tolist(), batches.addresses(batch), labels, strict=True)
            samples.update({(batch["subtask"], n): (relative(a, site), own) for n, a, own in rows})
    addresses, labels = zip(*(samples[key] for key in sorted(samples)), strict=True)
    shared = os.path.commonprefix(addresses)  # noqa: RUF071
    seen = {
        "count": len(dataset),
        "classes": list(getattr(dataset, "classes", None) or ()),
        "ids": "|".join(" ".join(map(str, batch["id"].tolist())) for batch in first),
        # These two are in order of sub-task and id.
        "labels": list(labels) if set(labels) != {None} else [],
        "addresses": f"{shared}{{{','.join(own[len(shared) :] for own in addresses)}}}",
        "batches": contents(first + second, is_exact),
    }
    if split != "test":
        seen["state"] = json.loads(json.dumps(state))
        seen["rest"] = contents(first[taken:] + second, is_exact)
    return {key: value for key, value in seen.items() if value != []}


def relative(address, site):
    return address.replace(f"{site.root}/", "").replace(site.url, "$URL")


def observe(reader, site, is_exact):
    """By split: what it gives, or the public class of its refusal. Missing ones are left out."""
    seen = {}
    for split in SPLITS:
        try:
            seen[split] = observe_split(reader, split, site, is_exact)
        except taskdata.TaskdataError as error:
            names = (cls.__name__ for cls in type(error).__mro__)
            refusal = next(name for name in names if name in taskdata.__all__)
            if split == "train":
                return {split: refusal}
            if not isinstance(error, taskdata.MissingSplitError):
                seen[split] = refusal
    return seen


def resume(reader, seen, is_exact):
    """By split, the rest of two epochs from the states in `seen`."""
    rests = {}
    for split, own in seen.items():
        if isinstance(own, dict) and "state" in own:
            with reader.open(split)[1] as batches:
                batches.load_state_dict(own["state"])
                rest = list(batches)
                # After an epoch's last batch, that was already the next epoch.
                rest += batches if own["ids"].count("|") else []
            rests[split] = contents(rest, is_exact)
    return rests


@cache
def recorded():
    return json.loads(RECORD.read_text("utf-8")) if RECORD.exists() else {}


def with_tolerance(own):
    if isinstance(own, dict):
        return {key: with_tolerance(value) for key, value in own.items()}
    if isinstance(own, list):
        return list(map(with_tolerance, own))
    return pytest.approx(own, abs=0.01) if isinstance(own, float) else own


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_what_was_recorded(name, tmp_path):
    assert name in recorded(), "run python -m tests.release.test_recorded_layouts"
    layout, record = LAYOUTS[name], recorded()[name]
    expected = record if layout.is_exact else with_tolerance(record)
    with written(layout, tmp_path) as (site, keys):
        reader = Reader(layout.kind, keys)
        seen = observe(reader, site, layout.is_exact)
        assert seen.keys() == expected.keys()
        for split, own in expected.items():
            assert seen[split] == own, split
        for split, rest in resume(reader, record, layout.is_exact).items():
            assert rest == expected[split]["rest"], split


def test_no_recorded_layout_has_gone():
    assert recorded().keys() <= LAYOUTS.keys()


def main():
    record = dict(recorded())
    for name in [name for name in LAYOUTS if name not in record]:
        layout = LAYOUTS[name]
        with tempfile.TemporaryDirectory() as folder, written(layout, Path(folder)) as place:
            site, keys = place
            record[name] = observe(Reader(layout.kind, keys), site, layout.is_exact)
        print(f"added {name}")
    rows = (f'"{name}":{json.dumps(own, separators=(",", ":"))}' for name, own in record.items())
    RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
