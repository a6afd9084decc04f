"""Speech beside the peers: as corpora ship it, as it was recorded, and in segments."""

from benchmarks.loaders import CORES, MASKS, fastest, ours, race, settings
from benchmarks.race import Entry

PER_SECOND = ("ms/audio s", 1e3, 1, 0)


def speech(folders, rounds):
    folder = folders["speech"]
    fairseq = settings("fairseq", "fairseq_012", "speech", folder=folder)
    peers = fairseq + [
        entry
        for name in ("DataLoader", "Lhotse", "SPDL", "Grain")
        for entry in settings(name, "peers", "speech", folder=folder, loader=name.lower())
    ]
    limit = settings("bare decode", "limits", "speech", [CORES], folder=folder)
    own = [ours(folder, "audio"), ours(folder, "audio", "taskdata, 8 masks", **MASKS)]
    rates = race("Speech", "audio s", PER_SECOND, own + peers + limit, rounds)
    yield "Speech: speed over fairseq", rates["taskdata"] / rates["fairseq"], 2.2
    yield "Speech: speed over the fastest peer", rates["taskdata"] / fastest(rates, peers), 1.6
    yield "Speech: share of bare decode", rates["taskdata"] / fastest(rates, limit), 0.85
    yield "Speech: share of speed kept with masks", rates[own[1].name] / rates["taskdata"], 0.95


def stereo_flac(folders, rounds):
    return _resampled("Stereo FLAC at 44.1 kHz", folders["stereo-flac"], rounds)


def stereo_wav(folders, rounds):
    return _resampled("Stereo WAV at 44.1 kHz", folders["stereo-wav"], rounds)


def studio_wav(folders, rounds):
    return _resampled("Mono WAV at 48 kHz", folders["studio-wav"], rounds)


def _resampled(title, folder, rounds):
    """Each peer has the number of workers that serves it best on speech."""
    workers = {"DataLoader": CORES, "SPDL": CORES + 1, "Grain": CORES}
    peers = [
        entry
        for name, count in workers.items()
        for entry in settings(name, "peers", "speech", [count], folder=folder, loader=name.lower())
    ]
    rates = race(title, "audio s", PER_SECOND, [ours(folder, "audio"), *peers], rounds)
    yield f"{title}: speed over the fastest peer", rates["taskdata"] / fastest(rates, peers), 1.3


def segments(folders, rounds):
    folder = folders["long-speech"]
    own = Entry("taskdata", "ours", "paired", {"data": f"{folder}/train.jsonl", "mode": "audio"})
    lhotse = settings("Lhotse", "peers", "segments", folder=folder)
    whole = settings("whole files", "peers", "segments", [CORES], folder=folder, seeks=False)
    rates = race("Segments, with transcripts", "audio s", PER_SECOND, [own, *lhotse], rounds)
    # Alone, since its workers would go on decoding in the others' turns.
    rates |= race("The same from whole files", "audio s", PER_SECOND, whole, 1)
    yield "Segments: speed over Lhotse", rates["taskdata"] / rates["Lhotse"], 1.3
    yield "Segments: speed over decoding whole files", rates["taskdata"] / rates["whole files"], 30
