import json
import re
import sys

import pytest

import taskdata
from taskdata.cli.main import main
from tests.support.commands import Job, Result, run_taskdata


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `taskdata` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    return lambda *arguments: Result(main(arguments), "".join(capsys.readouterr()))


def test_plugins_lists_each_component_with_its_provider(command):
    table = Job([sys.executable, "-m", "taskdata", "plugins"]).finish().succeeded()
    assert re.search(r"^sampler +length +taskdata ", table, re.M)
    listed = json.loads(command("plugins", "--json").succeeded())
    own = {"kind": "model", "name": "masked_lm", "provider": "taskdata"}
    assert {**own, "version": taskdata.__version__} in listed
    assert len({entry["kind"] for entry in listed}) == 13


def test_a_name_shows_the_keys_of_each_kind_that_has_it(command):
    page = command("plugins", "image").succeeded()
    assert re.search(r"^dataset image, from taskdata .*^encoder image, from", page, re.M | re.S)
    assert "task.dataset.input_size=224" in page
    assert "model.modalities.image.patch_size=16" in page
    assert "task.splits.NAME.batch_size=null" in command("plugins", "generic").succeeded()
    assert "storage.options.s3.KEY=VALUE" in command("plugins", "s3").succeeded()
    assert 'Did you mean "weighted"' in command("plugins", "weigted").refused()


def test_every_built_in_can_be_described(command):
    for entry in json.loads(command("plugins", "--json").succeeded()):
        if entry["provider"] == "taskdata":
            asked = "plugins", f"taskdata/{entry['name']}", "--kind", entry["kind"], "--json"
            (shown,) = json.loads(command(*asked).succeeded())
            assert shown.items() > entry.items()


@pytest.mark.parametrize(
    ("file", "given"),
    [
        ("one/in_a_file.py", "one/in_a_file.py"),
        ("two/in_a_folder.py", "./two/"),
        ("a-package/__init__.py", "a-package/"),
        ("src/in_src/__init__.py", "src/../src"),
    ],
)
def test_user_dir_takes_each_form_twice_over(file, given, command, tmp_path):
    name = file.partition("/")[0]
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(
        f"import taskdata\n@taskdata.register_collator('{name}')\nclass C(taskdata.Collator): pass"
    )
    page = command("plugins", name, "--user-dir", given, "--user-dir", given).succeeded()
    assert page.startswith(f"collator {name}, from ")


@pytest.mark.parametrize(
    ("file", "code", "message"),
    [
        ("exits.py", "raise SystemExit(3)", "cannot be imported: SystemExit: 3"),
        ("json.py", "", 'the installed module "json"'),
        ("v1.2.py", "", "a dot in its name"),
    ],
)
def test_a_user_dir_that_cannot_be_imported_says_why(file, code, message, command, tmp_path):
    (tmp_path / file).write_text(code)
    assert message in command("plugins", "--user-dir", file).refused()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["task", "storage", "format", "field"])
def test_new_plugin_derives_its_names_and_writes_tidy_code(kind, command, tmp_path):
    command("new-plugin", "taskdata-my-Data", "--kind", kind).succeeded()
    name = "my-data" if kind == "storage" else "my-Data"
    entry_point = f'{name} = "taskdata_my_data.{kind}:MyData{kind.title()}"'
    assert entry_point in (tmp_path / "taskdata-my-Data/pyproject.toml").read_text()
    shown = ["plugins", name, "--kind", kind, "--user-dir", "taskdata-my-Data"]
    assert run_taskdata(shown).succeeded().startswith(f"{kind} {name}, from taskdata_my_data")
    Job([sys.executable, "-m", "ruff", "check", "--no-cache", "."]).finish().succeeded()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../out", "cannot name a package"),
        ('a"b', "cannot name a package"),
        ("3d", "cannot name a package"),
        ("class", 'already has something called "class"'),
        ("NumPy", 'already has something called "numpy"'),
        ("taskdata-audio", 'The encoder "audio" exists'),
        ("mine", "./mine exists"),
    ],
)
def test_new_plugin_refuses_a_name_that_would_not_work(name, message, command, tmp_path):
    (tmp_path / "mine").write_text("kept")
    assert re.search(message, command("new-plugin", name).refused())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "given", ["no_init", "package/ramps.py", "package/__init__.py", "tasks_folder"]
)
def test_user_dir_takes_the_forms_that_fairseq_does(test_data, given):
    user_dir = f"--user-dir={test_data}/cases/user_dir_forms/{given}"
    plan = ["plan", user_dir, "--task=ramps", "dataset.batch_size=2", "--json"]
    ramps = json.loads(run_taskdata(plan).succeeded())["subtasks"]["ramps"]
    assert (ramps["samples"], ramps["updates"]) == (8, 4)


@pytest.mark.slow
def test_a_worker_process_finds_code_with_relative_imports(tmp_path):
    (tmp_path / "my-code/tasks").mkdir(parents=True)
    (tmp_path / "my-code/rows.py").write_text(
        "class Rows(list):\n    def __getitem__(self, n): return {'source': [float(n)]}"
    )
    (tmp_path / "my-code/tasks/own.py").write_text(
        "import taskdata\nfrom ..rows import Rows\n@taskdata.register_task('own')\n"
        "class Own(taskdata.Task):\n"
        "    def load_dataset(self, split): self.datasets[split] = Rows(range(3))"
    )
    (tmp_path / "my-code/__init__.py").touch()
    keys = "--task=own", "dataset={worker_type: process, disable_validation: true}"
    check = [
        "check",
        f"--user-dir={tmp_path}/my-code",
        *keys,
        f"--out={tmp_path}/out",
        "--workers=1",
    ]
    assert "3 samples" in run_taskdata(check).succeeded()


def test_a_plain_folders_other_code_is_not_imported(command, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/unrelated.py").write_text("raise SystemExit(3)")
    (tmp_path / "beside_models.py").touch()
    assert "sampler" in command("plugins", "--user-dir", ".").succeeded()
