from pathlib import Path

from tests.release.surface import surface


def test_the_public_names_flags_and_keys_are_those_on_record():
    recorded, now = Path(__file__).with_name("surface.txt").read_text().splitlines(), surface()
    gone = [line for line in recorded if line not in now]
    assert not gone, "a released line may only gain optional arguments: see docs/development.md"
    assert now == recorded, "record what is new: see docs/development.md"
