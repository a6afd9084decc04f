"""Writes reference/api/ from the docstrings of the public surface. `make docs` runs it.

A docstring may have Google's sections: Args, Returns, Yields, Raises, Attributes and Example.
An attribute is described by the `#:` comments above it.
"""

import dataclasses
import itertools
import re
from pathlib import Path

import griffe

import taskdata
from taskdata import testing
from tests.release.surface import HANDED, MEMBERS

FOLDER = Path(__file__).parent / "reference/api"
#: Each page's title, opening and names. Every public name must be on exactly one.
PAGES = {
    "loading": (
        "Loading batches",
        "From a config or a dataset to batches, and the errors on the way.",
        "load_config setup_task build_loader GroupedEpochBatchIterator Modality "
        "TaskdataError ConfigError DataError MissingSplitError",
    ),
    "trained": (
        "Using and scoring models",
        "Opening a run or an export, and training or evaluating in a loop of your own.",
        "load_model load_preprocessor Objective ResultDump merge_results evaluate_results",
    ),
    "data-plugins": (
        "Plugins for data",
        "What a task, dataset, field, sampler or collator is written with.",
        "setting Task TaskConfig Dataset FileDataset FileConfig Draw Lengths Inspection Field "
        "FieldConfig build_field Sampler Limits Collator current_pass preload draw_masks "
        "MaskSettings",
    ),
    "storage-plugins": (
        "Plugins for formats and stores",
        "What a format or a storage backend is written with.",
        "Format CorpusFile Reference Storage Entry open_storage",
    ),
    "training-plugins": (
        "Plugins for training",
        "What a model, encoder, criterion, optimizer, schedule or evaluator is written with.",
        "Model Loss Encoder EncoderConfig Criterion Optimizer OptimizerConfig LRScheduler "
        "Evaluator",
    ),
}
#: The name that each object which users are handed follows.
HANDED_BY = {path: re.match(r"\w+", path)[0] for path in HANDED}
DECORATORS = [name for name in taskdata.__all__ if name.startswith("register_")]
_WIDTH = 88
_MARKS = "classmethod", "staticmethod", "abstractmethod"
_IMPORTS = (
    "Import these from `taskdata`. The examples take `taskdata`, `torch`, `nn`, `np`, `Path` and "
    "`dataclass` as imported, and name files that stand for your own."
)


def one_line(text):
    return " ".join(str(text).split())


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    cells = [[one_line(cell).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join("| " + " | ".join(line) + " |" for line in cells)


def fenced(code, language="python"):
    return f"```{language}\n{code}\n```"


def parsed(obj):
    if not obj or not obj.docstring:
        return []
    # griffe splits text from code only under the plural.
    text = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
    return griffe.Docstring(f"\n{text}").parse(
        "google",
        warnings=False,
        returns_multiple_items=False,
        returns_named_value=False,
        trim_doctest_flags=True,
    )


def example(parts):
    yield "**Example**"
    has_prompts = any(kind.value == "examples" for kind, _ in parts)
    for kind, text in parts:
        if kind.value == "examples":
            yield fenced(text, "pycon")
        else:
            yield text if has_prompts or "```" in text else fenced(text)


def prose(obj):
    """A docstring as Markdown, but for its attributes, which join the class's table."""
    for section in parsed(obj):
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
        elif kind in ("parameters", "other parameters"):
            yield table(["Argument", "Meaning"], [[f"`{a.name}`", a.description] for a in value])
        elif kind in ("returns", "yields"):
            yield f"**{kind.title()}:** {one_line(value[0].description)}"
        elif kind in ("raises", "warns"):
            rows = [[f"`{error.annotation}`", error.description] for error in value]
            yield table([kind.title(), "When"], rows)
        elif kind == "examples":
            yield from example(value)
        elif kind == "admonition":
            yield f"**{section.title}:** {value.contents}"
        elif kind != "attributes":
            raise ValueError(f'{obj.path} has a section "{kind}", which this page cannot show.')


def comment_above(attribute):
    above = reversed(attribute.module.lines[: attribute.lineno - 1])
    lines = itertools.takewhile(lambda line: line.startswith("#:"), map(str.strip, above))
    return " ".join(line.removeprefix("#:").strip() for line in reversed(list(lines)))


def described(obj, kind):
    """What a docstring's Args or Attributes say, by name."""
    sections = (section for section in parsed(obj) if section.kind.value == kind)
    return {item.name.lstrip("*"): item.description for each in sections for item in each.value}


def signature(name, function, returns=True):
    words, kinds = [], griffe.ParameterKind
    stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    for parameter in function.parameters if function else ():
        if parameter.name[0] == "_" or (parameter.name == "self" and not name.startswith("def ")):
            continue
        if parameter.kind is kinds.keyword_only and not any(w.startswith("*") for w in words):
            words.append("*")
        word = stars.get(parameter.kind, "") + parameter.name
        word += f": {parameter.annotation}" if parameter.annotation else ""
        has_default = parameter.default is not None and parameter.kind not in stars
        words.append(f"{word} = {parameter.default}" if has_default else word)
    end = f" -> {function.returns}" if returns and function.returns else ""
    if len(line := f"{name}({', '.join(words)}){end}") <= _WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {word},\n" for word in words) + f"){end}"


def member_of(cls, name):
    found = cls.all_members[name]
    return found.final_target if found.is_alias else found


def attribute_row(cls, name):
    attribute = member_of(cls, name)
    meaning = described(cls, "attributes").get(name) or comment_above(attribute)
    meaning = meaning or (attribute.docstring.value if attribute.docstring else "")
    hint = re.sub(r"^ClassVar\[(.*)\]$", r"\1", str(attribute.annotation or ""))
    is_default = attribute.value is not None and "class-attribute" in attribute.labels
    is_default |= attribute.value is not None and "dataclass" in cls.labels
    default = re.sub(r"^field\(default_factory=(\w+)\)$", r"\1()", str(attribute.value))
    declared = name + (f": {hint}" if hint else "") + (f" = {default}" if is_default else "")
    return [f"`{declared}`", meaning]


def key_rows(config):
    for field in dataclasses.fields(config):
        if field.name != "_name":
            has_factory = field.default is dataclasses.MISSING
            default = field.default_factory() if has_factory else field.default
            shown = (
                f"{type(default).__name__}()"
                if dataclasses.is_dataclass(default)
                else repr(default)
            )
            yield [f"`{field.name}`", f"`{shown}`", field.metadata.get("help", "")]


def members(cls, names, owner):
    # An attribute that only keeps an argument of the constructor is described there.
    shown = {"__init__", "__new__", *described(cls, "parameters")}
    names = [name for name in names if name not in shown]
    names.sort(key=list(cls.all_members).index)
    if attributes := [name for name in names if member_of(cls, name).is_attribute]:
        yield table(["Attribute", "Meaning"], [attribute_row(cls, name) for name in attributes])
    for name in names:
        if name not in attributes:
            method = member_of(cls, name)
            marks = [mark for mark in _MARKS if mark in method.labels]
            yield f"### `{owner}.{name}`"
            yield fenced("".join(f"@{mark}\n" for mark in marks) + signature(f"def {name}", method))
            yield from prose(method)


def public_bases(value):
    for base in value.__bases__:
        if base.__module__.startswith("taskdata.") and base.__name__ not in taskdata.__all__:
            yield from public_bases(base)
        elif base.__name__ not in ("object", "ABC"):
            yield "nn.Module" if base.__name__ == "Module" else base.__name__


def class_entry(cls, value):
    name, names = value.__name__, MEMBERS.get(value.__name__, "").split()
    bases = ", ".join(dict.fromkeys(public_bases(value)))
    head = f"class {name}({bases})" if bases else f"class {name}"
    constructor = member_of(cls, "__init__") if "__init__" in names else None
    if constructor and "dataclass" not in cls.labels:
        head += "\n\n" + signature(name, constructor, returns=False)
    yield fenced(head)
    yield from prose(cls)
    yield from prose(constructor)
    if dataclasses.is_dataclass(value) and name.endswith(("Config", "Settings")):
        yield table(["Key", "Default", "Meaning"], key_rows(value))
    yield from members(cls, [*names, *getattr(value, "__members__", ())], name)


def entry(package, module, name):
    value = getattr(module, name)
    obj = package.modules_collection[f"{value.__module__}.{value.__qualname__}"]
    yield f"## `{name}`"
    if obj.is_class:
        yield from class_entry(obj, value)
    else:
        yield fenced(signature(f"{module.__name__}.{name}", obj))
        yield from prose(obj)
    for path, (value, names) in HANDED.items():
        if HANDED_BY[path] == name:
            cls = package.modules_collection[f"{value.__module__}.{value.__qualname__}"]
            yield f"## `{value.__name__}`"
            yield f"You get one from `{path}`, and never import its class."
            yield from prose(cls)
            yield from members(cls, names.split(), value.__name__)


def decorators(package):
    """They are one method, bound to each registry."""
    method = package["registry.Registry.register"]
    yield "## `register_KIND`"
    yield fenced(signature("taskdata.register_KIND", method, returns=False))
    yield from prose(method)
    rows = [
        [f"`{name}`", f"`{getattr(taskdata, name).__self__.group}`"] for name in sorted(DECORATORS)
    ]
    yield table(["Decorator", "Entry-point group"], rows)


def page(title, opening, parts):
    note = "<!-- Generated by `make docs`. Change the docstrings, not this page. -->"
    return "\n\n".join([f"# {title}", note, opening, *parts]) + "\n"


def pages():
    listed = [*DECORATORS, *(name for *_, names in PAGES.values() for name in names.split())]
    if odd := set(listed) ^ set(taskdata.__all__):
        raise ValueError(f"PAGES and taskdata.__all__ differ in {', '.join(sorted(odd))}.")
    package = griffe.load("taskdata", search_paths=[Path(taskdata.__file__).parents[1]])
    texts = {}
    for stem, (title, opening, names) in PAGES.items():
        parts = [part for name in names.split() for part in entry(package, taskdata, name)]
        first = decorators(package) if stem == "data-plugins" else ()
        texts[stem] = page(title, f"{opening} {_IMPORTS}", [*first, *parts])
    parts = [part for name in testing.__all__ for part in entry(package, testing, name)]
    texts["testing"] = page("Testing plugins", "\n\n".join(prose(package["testing"])), parts)
    return {FOLDER / f"{stem}.md": text for stem, text in texts.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text)
