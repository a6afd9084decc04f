"""Shortcuts from text files to their blocks."""

from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.loading import iterator, make_task, sources_by_id

UNMASKED = "task.skip_masking=true"


def blocks(data, *overrides, split="train", **arguments):
    """The dictionary, and each block's ids."""
    task = make_task("masked_lm", f"task.data={data}", UNMASKED, *overrides, splits=[split])
    found = sources_by_id(iterator(task, split, **arguments)).values()
    return task.source_dictionary, [block.tolist() for block in found]


def words(data, *overrides, **arguments):
    dictionary, found = blocks(data, *overrides, **arguments)
    return [dictionary.string(block) for block in found]


def write_tokenizer(path):
    """It splits the words of `write_text` into pieces, and only its padding names its pad."""
    pieces = ["[UNK]", "gap", "w", *(f"##{digit}" for digit in range(10))]
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding(pad_id=1, pad_token="gap")
    tokenizer.save(str(path))
    return path
