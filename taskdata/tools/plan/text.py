"""A forecast, an update and a run's starts, as lines for a terminal."""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterable, Iterator

from taskdata.planning.blend import saved_mix
from taskdata.planning.mix import describe_mix
from taskdata.planning.state import unpacked
from taskdata.runs.run_folder import Start
from taskdata.system.wording import aligned, count_of
from taskdata.tools.plan.forecast import CorpusForecast, Forecast, SubtaskForecast
from taskdata.tools.plan.replay import PlannedUpdate

STRIP_WIDTH = 72
BARS, PLAIN_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"
_OF_THE_EPOCH = "samples", "size", "batches", "updates", "share", "fillers", "padding"
_TITLES = "sub-task", "usable", "filtered", *_OF_THE_EPOCH


def describe_forecast(found: Forecast, bars: str) -> Iterator[str]:
    subtasks = found.subtasks
    for name, splits in found.data.items():
        yield from (f"{name} {split}: {line}" for split, line in splits.items())
    yield ""
    yield (
        f"Epoch 1 has {count_of(found.epoch_updates, 'update')} of "
        f"{count_of(found.batches_per_update, 'batch')}, on {count_of(found.world_size, 'rank')}."
    )
    yield ""
    yield from aligned([_TITLES, *(_row(name, each) for name, each in subtasks.items())])
    if sounds := {name: each for name, each in subtasks.items() if each.sound_used is not None}:
        yield ""
        yield from (
            f'A pass of "{n}" uses {o.sound_used:.1%} of its sound.' for n, o in sounds.items()
        )
    letters, order = _letters(subtasks), found.order[:STRIP_WIDTH]
    key = ", ".join(f"{letter} = {name}" for name, letter in letters.items())
    yield from ("", f"Updates 1 to {len(order)} ({key}):", "".join(map(letters.__getitem__, order)))

    length = count_of(found.run_updates, "update")
    yield from ("", f"The run has {length}, and ends in epoch {found.run_epochs:,}.", "")
    rows: list[tuple[str, ...]] = [
        (name, f"{each.run_updates:,}", f"{each.run_share:.1%}", f"{each.run_passes:,.2f}")
        for name, each in subtasks.items()
    ]
    yield from aligned([("sub-task", "updates", "share", "passes"), *rows])
    for name, each in subtasks.items():
        rows = [
            (
                corpus,
                f"{own.usable:,}",
                _size(own),
                f"{own.share * 100:.3g}%",
                f"{own.run_passes:,.2f}",
            )
            for corpus, own in each.corpora.items()
        ]
        titles = f'corpus of "{name}"', "usable", "size", "share", "passes"
        yield from ("", *aligned([titles, *rows])) if rows else ()
    yield from ("", "Each one's share, from the first update to the last:")
    for name, letter in letters.items():
        shares = (span.updates[name] / (span.last - span.first + 1) for span in found.bins)
        heights = (max(round(share * (len(bars) - 1)), share > 0) for share in shares)
        yield f"{letter} |{''.join(bars[height] for height in heights)}|"
    yield ""
    yield from map(describe_mix, found.mix)
    for first, last in found.skip_updates:
        yield f"Updates {first:,} to {last:,} are stepped over."
    yield from (f"warning: {warning}" for warning in found.warnings)


def describe_update(found: PlannedUpdate) -> Iterator[str]:
    yield (
        f'Update {found.update:,} is of "{found.subtask}", in epoch {found.epoch:,}: '
        f"{count_of(len(found.batches), 'batch')} on {count_of(found.world_size, 'rank')}."
    )
    if found.skipped:
        yield "optimization.skip_updates steps over it."
    for batch in found.batches:
        facts = [count_of(len(batch.ids), "sample")]
        facts += [] if batch.corpora else [f"pass {batch.pass_number:,}"]
        facts += [f"echo {batch.echo}"] * (batch.echo > 1) + ["filler"] * batch.filler
        yield from ("", f"rank {batch.rank}, step {batch.step}: {', '.join(facts)}")
        origins = [
            f"{corpus}, pass {number:,}: "
            for corpus, number in zip(batch.corpora, batch.passes, strict=True)
        ]
        for origin, address in itertools.zip_longest(origins, batch.addresses, fillvalue=""):
            yield f"  {origin}{address}"


def describe_starts(starts: Iterable[Start]) -> Iterator[str]:
    for number, start in enumerate(starts, 1):
        yield (
            f"Start {number}, after update {start.update:,}: "
            f"{count_of(start.batches_per_update, 'batch')} in an update, on "
            f"{count_of(start.world_size, 'rank')}"
        )
        yield from (f"  {describe_mix(mix)}" for mix in start.mix)
        for name, saved in unpacked(start.state)["subtasks"].items():
            if "blend" in saved:
                shares = saved_mix(saved["blend"]).amounts.items()
                parts = ", ".join(f"{corpus} {share * 100:.3g}%" for corpus, share in shares)
                yield f'  In "{name}": {parts}'
    yield from ("", "--update U lists the samples of one update.")


def _size(of: SubtaskForecast | CorpusForecast) -> str:
    if of.hours is not None:
        return f"{of.hours:,.1f} hours" if of.hours >= 1 else f"{of.hours:.2g} hours"
    return "-" if of.tokens is None else f"{of.tokens:,} tokens"


def _row(name: str, subtask: SubtaskForecast) -> tuple[str, ...]:
    padding = "-" if subtask.padding is None else f"{subtask.padding:.1%}"
    counts = (
        subtask.usable,
        subtask.filtered,
        subtask.samples,
        subtask.batches,
        subtask.updates,
        subtask.fillers,
    )
    *samples, batches, updates, fillers = (f"{count:,}" for count in counts)
    return (
        name,
        *samples,
        _size(subtask),
        batches,
        updates,
        f"{subtask.share:.1%}",
        fillers,
        padding,
    )


def _letters(names: Iterable[str]) -> dict[str, str]:
    """A letter of its subtask for each, from its name where one is free."""
    letters: dict[str, str] = {}
    choices = string.ascii_letters + string.digits
    for name in names:
        free = (c for c in name + choices if c in choices and c not in letters.values())
        letters[name] = next(free, "?")
    return letters
