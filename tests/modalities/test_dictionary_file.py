import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given

from taskdata import DataError
from tests.support.damage import damaged
from tests.support.loading import make_task

CLEAN = 'the 30\n, 20\n007 10\n" 5\ncafé; 1\n'


def dictionary_of(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "dict.txt").write_bytes(data.encode() if isinstance(data, str) else data)
        Path(folder, "train.txt").write_text("the")
        return make_task("masked_lm", f"task.data={folder}", splits=()).source_dictionary


def tokens_of(data):
    return dictionary_of(data).symbols[4:-1]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "  \n\n \t\n"),
        CLEAN.rstrip(),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "    "),
        CLEAN.replace("\n", ".0\n"),
        f"token count\n{CLEAN}",
        f"English vocabulary\n{CLEAN}",
        f"Words of the corpus\n{CLEAN}",
        'token count\nthe 30\n, 20\n\ufefftoken count\n007 10\n" 5\ncafé; 1\n',
        f"Vocabulary\n\nword\tfrequency\n{CLEAN}",
        'token,count\nthe,30\n",",20\n007,10\n"""",5\ncafé;,1\n',
        'the, 30\n,, 20\n007, 10\n", 5\ncafé;, 1\n',
        'Tokens;;\n;;\ntoken;count;\nthe;30;\n,;20;\n"007";"10";\n"""";5;\n"café;";1;\n',
    ],
)
def test_any_saved_form_gives_the_same_tokens(data):
    assert tokens_of(data) == ["the", ",", "007", '"', "café;"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("the\nof 2\n", ":1: expected"),
        ("the NaN\nof 2\n", ":1: expected"),
        ("the many\nof 2\n", ":1: expected"),
        ("New York #N/A\n\nof 2\n", ":1: expected"),
        ("the 3o\nof 2\n", ":1: expected"),
        ("the 3\ntoken count\nof 2\n", ":2: expected"),
        ("the 3\nof,2\n", ":2: expected"),
        ("the 3\n\n<unk> 2\n", ':3: "<unk>" already has an id'),
        ("\n \n", " lists no tokens"),
    ],
)
def test_a_line_that_would_shift_the_ids_is_refused(data, message):
    with pytest.raises(DataError, match=f"dict.txt{message}"):
        tokens_of(data)


def test_an_unquoted_table_keeps_its_tokens_quotes():
    assert tokens_of('"a",3\n"b,2\nc",1\n') == ['"a"', '"b', 'c"']


def test_overwrite_keeps_fairseqs_numbering():
    dictionary = dictionary_of("<s> 0 #fairseq:overwrite\na 1")
    assert (dictionary.bos(), dictionary.index("<s>"), dictionary.index("a")) == (0, 4, 5)


def test_white_space_can_be_a_token_or_part_of_one():
    tokens = ["a\u0085b", "\u0085", "\u2028", "c\u2028", "\xa0", "\x0c", "", " ", "\t", "d e"]
    assert tokens_of("".join(f"{token} 1\n" for token in tokens)) == tokens


@pytest.mark.parametrize("name", ["ltr", "gpt2-bpe", "bert-zh"])
def test_real_dictionaries_have_a_token_for_each_line(test_data, name):
    data = (test_data / f"formats/fairseq/dict.{name}.txt").read_bytes()
    lines = data.decode().removesuffix("\n").split("\n")
    assert tokens_of(data) == [line.rpartition(" ")[0] for line in lines]


@pytest.mark.slow
@given(damaged(CLEAN.encode(), b'a b\n"a",1\n<s>,2 #fairseq:overwrite\n'))
def test_any_bytes_give_a_dictionary_or_our_error(data):
    with suppress(DataError):
        assert len(tokens_of(data)) <= len(data)
