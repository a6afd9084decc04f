"""Speech beside the peers: as corpora ship it, as it was recorded, and in segments."""

from benchmarks.loaders import CORES, MASKS, ours, settings
from benchmarks.race import Entry, fastest, rates
from benchmarks.table import Row


def speech(folders, rounds):
    folder = folders["speech"]
    fairseq = settings("fairseq", "fairseq_012", "speech", folder=folder)
    peers = fairseq + [
        entry
        for name in ("DataLoader", "Lhotse", "SPDL", "Grain")
        for entry in settings(name, "peers", "speech", folder=folder, loader=name.lower())
    ]
    limit = settings("bare decode", "limits", "speech", [CORES], folder=folder)
    own = [ours(folder, "audio"), ours(folder, "audio", "masks", **MASKS)]
    rate = rates(own + peers + limit, rounds)
    for others, target in ((fairseq, 2.2), (peers, 1.6), (limit, 0.85)):
        yield Row("FLAC speech, audio s/s", rate["taskdata"], *fastest(rate, others), target)
    yield Row("Speech with 8 masks each", rate["masks"], "no masks", rate["taskdata"], 0.95)


def resampled(folders, rounds):
    """Each peer has the number of workers that serves it best on speech."""
    workers = {"DataLoader": CORES, "SPDL": CORES + 1, "Grain": CORES}
    for title, data in (
        ("Stereo FLAC at 44.1 kHz", "stereo-flac"),
        ("Stereo WAV at 44.1 kHz", "stereo-wav"),
        ("Mono WAV at 48 kHz", "studio-wav"),
    ):
        folder = folders[data]
        peers = [
            Entry(name, "peers", "speech", {"folder": folder, "loader": name.lower(), "workers": n})
            for name, n in workers.items()
        ]
        rate = rates([ours(folder, "audio"), *peers], rounds)
        yield Row(f"{title}, audio s/s", rate["taskdata"], *fastest(rate, peers), 1.3)


def segments(folders, rounds):
    folder = folders["long-speech"]
    own = Entry("taskdata", "ours", "paired", {"data": f"{folder}/train.jsonl", "mode": "audio"})
    lhotse = settings("Lhotse", "peers", "segments", folder=folder)
    whole = settings("whole files", "peers", "segments", [CORES], folder=folder, seeks=False)
    # Apart, since its workers would go on decoding in the others' turns.
    rate = rates([own, *lhotse], rounds) | rates(whole, 1)
    for others, target in ((lhotse, 1.3), (whole, 30)):
        yield Row("Segments with text, audio s/s", rate["taskdata"], *fastest(rate, others), target)
