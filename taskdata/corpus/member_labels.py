"""Which `.cls` file of an archive has each sample's label."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from taskdata.corpus.formats.archive_members import Member
from taskdata.errors import DataError


def labels_beside(
    samples: Sequence[Member], labels: Sequence[tuple[Member, str]], field: str | None, address: str
) -> list[str | None]:
    """None for a sample that has none. `field`, such as "output.cls", picks among several."""
    texts: dict[str, list[tuple[Member, str]]] = defaultdict(list)
    for label in sorted(labels, key=lambda label: label[0].position):
        if not field or label[0].name.endswith(f".{field}"):
            texts[_stem_of(label[0].name)].append(label)
    if field and samples and not texts:
        raise DataError(f"{address} has no file that ends in .{field}. Check label_column.")
    copies: dict[str, list[Member]] = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.position):
        copies[sample.name].append(sample)
    # KEY.output.cls is for KEY.jpg, but cat.1.cls is only for cat.1.jpg.
    fields: dict[str, list[str]] = defaultdict(list)
    for stem in sorted(texts.keys() - set(map(_stem_of, copies))):
        if not stem.rpartition(".")[2].isdigit():
            fields[_stem_of(stem)].append(stem)
    groups = _groups([*samples, *(member for member, _ in labels)])

    def candidates(name: str) -> list[tuple[Member, str]]:
        stem, key = _stem_of(name), _key_of(name)
        stems = [own for own in (stem, key) if own in texts][:1] or fields[stem] or fields[key]
        if len(stems) > 1:
            raise DataError(
                f"{address}: {name} has the labels {stems[0]}.cls and {stems[1]}.cls. Pick one, "
                f"as with label_column={stems[0].rpartition('.')[2]}.cls."
            )
        return texts[stems[0]] if stems else []

    found: dict[Member, str | None] = {}
    for name, own in copies.items():
        beside = candidates(name)
        if len(beside) == len(own) or (beside and len(own) == 1):
            found.update(zip(own, (text for _, text in beside[-len(own) :]), strict=True))
        else:
            by_group = {groups[member]: text for member, text in beside}
            found.update((sample, by_group.get(groups[sample])) for sample in own)
    return [found[sample] or None for sample in samples]


def _groups(members: list[Member]) -> dict[Member, int]:
    """WebDataset's samples: files in a row that have one key, and no name twice."""
    groups, number, key, names = {}, 0, "", set[str]()
    for member in sorted(members, key=lambda member: member.position):
        if _key_of(member.name) != key or member.name in names:
            number, key, names = number + 1, _key_of(member.name), set()
        names.add(member.name)
        groups[member] = number
    return groups


def _stem_of(name: str) -> str:
    return name.rpartition(".")[0]


def _key_of(name: str) -> str:
    """WebDataset's name for a sample: its files differ only after the first dot."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0]
