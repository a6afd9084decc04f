from contextlib import suppress

import pytest
from hypothesis import given

from taskdata import ConfigError, load_config
from taskdata.config.sources import leaves, read_file, read_override
from tests.support.damage import damaged
from tests.support.loading import make_task

CLEAN = """\
task:
  _name: audio_pretraining
  data: C:\\café 1/007
  sample_rate: 16000
optimization:
  lr: [0.0001]
"""


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", " \t\n\t\n\n").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("  ", "\t").encode(),
        CLEAN.replace(": ", ":\t").encode(),
        CLEAN.replace(": ", ":\xa0").replace("  ", "\xa0\xa0").encode(),
        f"# A title\n---\n{CLEAN}...\n".encode(),
        CLEAN.replace("C:", "'C:").replace("007", "007'").encode(),
        CLEAN.replace("16000", "16000.0").replace("0.0001", "1e-4").encode(),
        CLEAN.replace("16000", "16_000").encode(),
    ],
)
def test_any_saved_form_gives_the_same_config(tmp_path, data):
    (tmp_path / "run.yaml").write_bytes(data)
    cfg = load_config(tmp_path / "run.yaml")
    assert (cfg.task.data, cfg.task.sample_rate) == ("C:\\café 1/007", 16_000)
    assert cfg.optimization.lr == [0.0001]


def test_a_tab_inside_a_value_stays(tmp_path):
    (tmp_path / "run.yaml").write_text('a: x\ty\t# note\nb: "x\ty"\n')
    assert [value.text for value in read_file(tmp_path / "run.yaml").values()] == 2 * ["x\ty"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "007").mkdir()
    (tmp_path / "007/a.txt").write_text("a b")
    (tmp_path / "words").write_text("b 1")
    (tmp_path / "run.yaml").write_text("task: {_name: masked_lm, data: ~/007}")
    assert load_config("~/run.yaml").task.data == "~/007"
    task = make_task("masked_lm", "task.data=~/007:~/007", "task.dictionary=~/words")
    assert (len(task.dataset("train")), task.source_dictionary.index("b")) == (2, 4)


RICH = (
    b'%YAML 1.1\n---\na: &x {b: "\\U0001F600\\x41", c: [1, ~]}\nd:\n  <<: *x\n  e: !!str |\n   f\n'
)


@given(damaged(RICH, CLEAN.encode("utf-16")))
def test_any_bytes_give_a_tree_or_our_error(tmp_path, data):
    (tmp_path / "any.yaml").write_bytes(data)
    with suppress(ConfigError):
        assert all(isinstance(key, str) for key, _ in leaves(read_file(tmp_path / "any.yaml")))


@given(damaged(b'a.b={c: &x [1, "\\U0001F600"], d: *x}', b"a='b''c'"))
def test_any_override_gives_a_tree_or_our_error(data):
    with suppress(ConfigError):
        assert len(read_override(data.decode(errors="surrogateescape"))) == 1


@pytest.mark.parametrize(
    "override",
    ['a="\\UFFFFFFFF"', 'a="\\U00110000"', "a." * 5000 + "a=1"],
    ids=["overflow", "no character", "deep"],
)
def test_what_would_upset_the_parser_is_our_error(override):
    with pytest.raises(ConfigError):
        read_override(override)
