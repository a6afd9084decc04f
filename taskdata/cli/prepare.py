"""`taskdata prepare`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from taskdata.cli.console import add_debug_flag, out_path, setting_argument
from taskdata.cli.workers_flag import add_workers_flag, worker_count
from taskdata.config.groups import StorageConfig
from taskdata.config.load import read_sources
from taskdata.config.schema import check_values
from taskdata.config.typed import checked_object, typed_node
from taskdata.errors import ConfigError, hide_secrets, printable

SUMMARY = "Write manifests of audio or images, or binarise text."

_KINDS = {
    "audio": "Write fairseq's train.tsv and valid.tsv.",
    "image": "Write train.jsonl and valid.jsonl, with sub-folders as labels.",
    "text": "Write dict.txt, and each split's .bin and .idx, as fairseq-preprocess does.",
}
_LEFT_OUT_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, dest="kind", metavar="KIND")
    for kind, summary in _KINDS.items():
        own = kinds.add_parser(kind, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(parser=own)
        add, is_text = own.add_argument, kind == "text"
        add("data", metavar="DATA", help=f"a {'file or ' * is_text}folder, with or without splits")
        add("overrides", nargs="*", metavar="storage.KEY=VALUE", help="how to reach remote data")
        add("--out", metavar="DIR", required=True, help="the folder to write to")
        if is_text:
            _add_text_arguments(own)
        else:
            add(
                "--valid-fraction",
                metavar="SHARE",
                type=float,
                help="the share to hold out if there is no validation split; 0.01 by default",
            )
        add("--force", action="store_true", help="replace what an earlier run wrote there")
        add("--json", action="store_true", help="print the result as JSON")
        add_debug_flag(own)


def _add_text_arguments(parser: argparse.ArgumentParser) -> None:
    add, add_one_of = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--valid", metavar="PATH", help="the validation text, if it is not in DATA")
    add_one_of("--dictionary", metavar="FILE", help="a dict.txt to use, instead of counting one")
    add_one_of("--tokenizer", metavar="NAME", help="a tokenizer.json or a Hugging Face name")
    add_one_of("--max-words", metavar="N", type=int, help="keep this many of the commonest words")
    add("--text-column", metavar="NAME", help='the column of JSON Lines or CSV, if not "text"')
    add("--documents", action="store_true", help="keep a record's lines, for complete_doc")
    add_workers_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    out = out_path(arguments.out)
    prepare = _prepare_text if arguments.kind == "text" else _prepare_manifests
    result = {"out": str(out), **prepare(arguments, _storage(arguments.overrides), out)}
    result["keys"] = {key: hide_secrets(value) for key, value in result["keys"].items()}
    print(json.dumps(result, indent=2) if arguments.json else _describe(result, arguments.kind))


def _storage(overrides: list[str]) -> StorageConfig:
    for override in overrides:
        if not override.startswith("storage."):
            key = override.partition("=")[0]
            raise ConfigError(f'"{key}" is not a key of storage, the only group that applies here.')
    given = read_sources([], overrides).get("storage", {})
    return checked_object(typed_node(StorageConfig, given, "storage"), "storage")


def _prepare_manifests(
    arguments: argparse.Namespace, storage: StorageConfig, out: Path
) -> dict[str, Any]:
    from taskdata.modalities.splits import CorpusConfig
    from taskdata.preparing.manifests import prepare_audio, prepare_images

    if (fraction := arguments.valid_fraction) is not None and not 0 <= fraction < 1:
        raise ConfigError(f"--valid-fraction is {fraction}. Give a share from 0 to below 1.")
    prepare = prepare_audio if arguments.kind == "audio" else prepare_images
    return prepare(
        CorpusConfig(data=arguments.data, storage=storage), fraction, out, arguments.force
    )


def _prepare_text(
    arguments: argparse.Namespace, storage: StorageConfig, out: Path
) -> dict[str, Any]:
    from taskdata.modalities.text.corpus import TextCorpusConfig
    from taskdata.preparing.text import prepare_text

    check_values(arguments.max_words, "--max-words", {"at_least": 1})
    cfg = TextCorpusConfig(
        data=arguments.data,
        storage=storage,
        text_column=arguments.text_column,
        tokenizer=arguments.tokenizer,
        dictionary=arguments.dictionary,
        max_words=arguments.max_words,
        sample_break_mode="complete_doc" if arguments.documents else "none",
    )
    return prepare_text(cfg, arguments.valid, worker_count(arguments), out, arguments.force)


def _describe(result: dict[str, Any], kind: str) -> str:
    lines = [f"Wrote to {result['out']}:"]
    for split, figures in result["splits"].items():
        counts = (
            f"{n:,{'.2f' if key == 'hours' else ''}} {key}" for key, n in figures.items() if n
        )
        lines.append(f"  {split}: {', '.join(counts)}")
    if left_out := result["left_out"]:
        lines.append(f"Left out {len(left_out):,}:")
        lines += [f"  {file['address']}: {file['why']}" for file in left_out[:_LEFT_OUT_SHOWN]]
        if len(left_out) > _LEFT_OUT_SHOWN:
            lines.append("  ... --json lists them all.")
    keys = (setting_argument(f"task.{kind}.{key}", value) for key, value in result["keys"].items())
    return "\n".join(map(printable, [*lines, f"To train on it: {' '.join(keys)}"]))
