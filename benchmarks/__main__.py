"""Prints the table of docs/performance.md. Each section yields some of its rows.

python -m benchmarks [--rounds N] [SECTION ...]
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import footprint, gil, loaders, packing, speech, stores, table, text, training
from benchmarks.corpora import Folders
from benchmarks.race import FIGURES, HOME, Failed

SECTIONS = (
    *(footprint.first_index, footprint.start_up, footprint.manifests),
    *(text.split_text, text.tokenised_text, packing.raw_text),
    *(loaders.planning, packing.packed_planning),
    *(loaders.photos, loaders.large_photos, loaders.captions),
    *(speech.speech, speech.resampled, speech.segments),
    *(loaders.text, packing.packed_tokens, packing.fill, packing.many_corpora),
    *(loaders.mixed, loaders.plain, loaders.plain_start, loaders.scaling, gil.gil),
    *(stores.remote, stores.echo, stores.nodes),
    *(footprint.memory, training.step, training.checkpoints),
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
    HOME.mkdir(exist_ok=True)
    FIGURES.write_text("")
    print(table.HEADER)
    failures = []
    for name in options.sections or sections:
        try:
            for row in sections[name](folders, options.rounds):
                print(row)
        except Failed as failure:  # The other sections are still worth their time.
            failures.append(f"{name}: {failure}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
