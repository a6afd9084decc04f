"""Prints the tables of docs/performance.md.

python -m benchmarks [--rounds N] [SECTION ...]
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import footprint, gil, loaders, packing, speech, stores, text, training
from benchmarks.corpora import Folders
from benchmarks.race import HOME

SECTIONS = (
    *(loaders.planning, loaders.photos, loaders.large_photos, loaders.text),
    *(speech.speech, speech.stereo_flac, speech.stereo_wav, speech.studio_wav, speech.segments),
    loaders.captions,
    *(loaders.mixed, loaders.plain, loaders.scaling, gil.gil),
    *(stores.remote, stores.echo, stores.nodes),
    *(packing.fill, packing.packed_planning, packing.packed_tokens, packing.raw_text),
    *(packing.many_corpora, text.split_text, text.tokenised_text),
    footprint.first_index,
    *(footprint.start_up, footprint.manifests, footprint.memory),
    *(training.step, training.checkpoints),
)


def main():
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in set(options.sections) - sections.keys():
        parser.error(f"there is no section {name}. Choose from {', '.join(sections)}.")
    if not os.environ.get("TASKDATA_TEST_DATA"):
        sys.exit("Set TASKDATA_TEST_DATA to the folder that holds corpora/.")
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["TASKDATA_CACHE"] = str(HOME / "cache")
    folders = Folders(Path(os.environ["TASKDATA_TEST_DATA"]).resolve() / "corpora", HOME / "data")
    chosen = [sections[name] for name in options.sections or sections]
    ratios = [ratio for section in chosen for ratio in section(folders, options.rounds)]
    print("\n| Ratio | Measured | Target | Met |\n| --- | ---: | ---: | --- |")
    for name, ratio, target in ratios:
        print(f"| {name} | {ratio:.3g} | {target} | {'yes' if ratio >= target else '**no**'} |")


if __name__ == "__main__":
    main()
