"""What a release's docs showed keeps working, and nothing is public that the docs do not show."""

import ast
import hashlib
import re

import pytest

import taskdata
from tests.release.surface import FROZEN, surface
from tests.support.commands import ROOT

# A released list never changes.
RELEASES = {"0.1.0": "da30af283b215009", "0.2.0": "ffb09bb8d6640edf"}


def split_at_arguments(line):
    """A member's owner may have brackets too, as in `load_model(masked_lm): forward(self)`."""
    owner = re.match(r"(?:[\w.]+\(\w+\): )?", line)[0]
    name, bracket, rest = line.removeprefix(owner).partition("(")
    return owner + name, bracket, rest


def arguments(line):
    """Each with its default: those that may be given by place, and the others."""
    parsed = ast.parse(f"def f({split_at_arguments(line)[2]}: ...").body[0].args
    defaults = [None] * (len(parsed.args) - len(parsed.defaults)) + parsed.defaults
    by_place, by_name = (
        [
            (argument.arg, value and ast.unparse(value))
            for argument, value in zip(*pair, strict=True)
        ]
        for pair in ((parsed.args, defaults), (parsed.kwonlyargs, parsed.kw_defaults))
    )
    return by_place, {
        *by_name,
        *((rest.arg, "*") for rest in (parsed.vararg, parsed.kwarg) if rest),
    }


def keeps(released, line, changelog):
    """Whether a program that relies on `released` can do with `line`."""
    (name, _, old), (new_name, _, new) = (text.partition(" = ") for text in (released, line))
    if released.startswith("[") and old:  # A changed default needs its upgrade step.
        return name == new_name and (old == new or name.rpartition(".")[2] in changelog)
    (name, _, old), (new_name, _, new) = (text.partition(" {") for text in (released, line))
    if old:  # Choices may be added, or left open.
        choices = [set(re.findall(r"[\w.-]+", text)) for text in (old, new)]
        return name == new_name and (not new or choices[0] <= choices[1])
    name, has_arguments, _ = split_at_arguments(line)
    if released == line or split_at_arguments(released)[0] != name or not has_arguments:
        return released == line
    (old, old_named), (new, new_named) = arguments(released), arguments(line)
    added = [*new[len(old) :], *(new_named - old_named)]
    return new[: len(old)] == old and old_named <= new_named and all(value for _, value in added)


@pytest.mark.parametrize("release", RELEASES)
def test_what_a_release_showed_is_still_there(release):
    frozen, changelog = FROZEN / f"{release}.txt", (ROOT / "CHANGELOG.md").read_text()
    assert hashlib.sha256(frozen.read_bytes()).hexdigest().startswith(RELEASES[release])
    now = surface()
    changed = set(frozen.read_text().splitlines()) - set(now)
    assert [old for old in changed if not any(keeps(old, line, changelog) for line in now)] == []


def test_this_version_has_frozen_its_own():
    assert taskdata.__version__ in RELEASES, "run `python -m tests.release.surface`"


@pytest.mark.parametrize(
    ("released", "line", "is_kept"),
    [
        ("f(a, b=1)", "f(a, b=1, c=2, *, d=None)", True),
        ("f(a, b=1)", "f(a, c=2, b=1)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a, **more)", "f(a)", False),
        ("[Task] task.said = 1", "[Task] task.said = 2", True),
        ("[Task] task.unsaid = 1", "[Task] task.unsaid = 2", False),
        ("--flag {a,b}", "--flag {a,b,c}", True),
        ("--flag {a,b}", "--flag {a,c}", False),
    ],
)
def test_a_break_is_told_from_an_addition(released, line, is_kept):
    assert keeps(released, line, "The default of said has changed.") == is_kept


def test_every_public_name_is_in_the_docs():
    # The API reference is generated from the surface, so it shows whatever that has.
    left_out = {ROOT / "docs/development.md", *ROOT.glob("docs/reference/api/*.md")}
    pages = set(ROOT.glob("docs/**/*.md")) - left_out
    words = set(re.findall(r"\w+", "".join(path.read_text() for path in pages)))
    lines = [re.sub(r"\(.*?\)", "", line) for line in surface() if line.startswith("taskdata.")]
    names = {re.findall(r"\w+", line)[-1] for line in lines}
    assert {name for name in names - words if not name.startswith("__")} == set()
