"""A marked secret goes into every place that takes one, and is found in no output."""

import json
import logging
import os
import shutil
from urllib.parse import unquote

import pytest
import soundfile
from hypothesis import example, given, settings
from hypothesis import strategies as st

from taskdata import ConfigError, TaskdataError, open_storage
from taskdata.addresses import public, redact_text
from taskdata.cli.main import main
from taskdata.config.load import config_from, read_sources
from taskdata.config.saved import public_yaml
from taskdata.corpus.listing import split_at_colons
from taskdata.errors import OutageError
from taskdata.tasks.exclusions import Exclusion, list_text
from tests.support import commands, files, ftp
from tests.support.loading import frozen, iterator, make_task

MARK = "hush"


def marked(marks):
    """However it is cut or quoted, each piece still has the mark."""
    return st.lists(st.sampled_from(marks), max_size=4).map(lambda own: MARK.join(["", *own, ""]))


passwords = marked([*"@/:?#'!$&()*+,;=~|[]é ", ":/", "%40", "%2F"])
queries = marked([*"@/:?'!$&()*+,;=~|", ":/", "%27", "%2F"]).map("sig={}".format)


def signed(url, password, query=""):
    return url.replace("//", f"//me:{password}@", 1) + (query and f"?{query}")


def assert_nowhere(*outputs):
    """Each is text, or a folder."""
    for output in outputs:
        if isinstance(output, str):
            assert MARK not in output
            continue
        for path in output.rglob("*"):
            assert MARK not in path.name
            assert path.is_dir() or MARK.encode() not in path.read_bytes(), path


@settings(max_examples=300)
@given(
    passwords,
    queries,
    st.sampled_from(["127.0.0.1:1", "data.example", "[::1]:1", "localhost"]),
    st.sampled_from(["/a", "/a/icon@2x.png", "/{0..3}.tar", "/"]),
)
def test_a_url_is_parted_from_its_secrets_whatever_they_hold(password, query, host, path):
    plain = f"http://{host}{path}"
    url = signed(plain, password, query)
    assert public(url) == signed(plain, "", "<hidden>").replace("me:", "<hidden>")
    assert split_at_colons(f"{url}:{url}", os.path.exists) == [url, url]
    assert_nowhere(public(f"{url}:{url}"), redact_text(f"No luck with {url}, or with url={url!r}."))
    if host[-2:] == ":1" or "@" not in password:  # Else a piece of it may pass for the host.
        store = open_storage(url)
        assert store.root == plain
        assert_nowhere(repr(vars(store)))


def test_a_path_may_follow_a_signed_url(tmp_path):
    url = "http://127.0.0.1:1/a?sig=b:/c"
    for path in (str(tmp_path), f"{tmp_path}/*.tar"):
        assert split_at_colons(f"{url}:{path}", os.path.exists) == [url, path]


def test_a_login_with_two_readings_is_refused_unshown():
    with pytest.raises(ConfigError, match="%40") as refusal:
        open_storage("http://me:hush@hush.a/hush@b.example/c")
    assert_nowhere(str(refusal.value))


class Places:
    """One server's data, named with secrets in each way that there is."""

    def __init__(self, corpus, web, folder, password, query):
        self.corpus, self.web, self.folder = corpus, web, folder
        self.password, self.query = password, query

    def url(self, path):
        return signed(f"{self.web.url}/{path}", self.password, self.query)

    def admit(self, request):
        is_ours = request.login == f"me:{unquote(self.password)}"
        return None if is_ours and unquote(request.query) == unquote(self.query) else 403

    def write(self, name, lines):
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines))
        return str(self.folder / name)

    def tsv(self, name, root, spell):
        paths = sorted(self.corpus.glob("audio/train/*"))
        rows = (f"{spell(path)}\t{soundfile.info(path).frames}" for path in paths)
        return self.write(name, [root, *rows])

    def subtasks(self):
        def row(path):
            return self.url(path.relative_to(self.corpus))

        images = sorted(self.corpus.glob("image/train/*/*"))
        rows = [json.dumps({"path": row(path), "label": path.parent.name}) for path in images]
        text = self.url("text/train.txt")
        return {
            "folder": ("audio", {"data": self.url("audio"), "exclude": self.url("none.jsonl")}),
            "rows": ("audio", {"data": self.tsv("rows.tsv", "/", row)}),
            "slices": (
                "audio",
                {"data": self.tsv("cut.tsv", "/", lambda p: f"{row(p)}:0:{p.stat().st_size}")},
            ),
            "first_line": (
                "audio",
                {"data": self.tsv("root.tsv", self.url("audio/train"), lambda path: path.name)},
            ),
            "root": (
                "audio",
                {"data": self.tsv("a.tsv", "/", lambda p: p.name), "root": self.url("audio/train")},
            ),
            "manifest": ("image", {"data": self.url("image"), "manifest": self.url("list.txt")}),
            "image_rows": ("image", {"data": self.web.url, "manifest": self.write("a.txt", rows)}),
            "list": ("image", {"data": [self.url("image/train"), self.url("image/valid")]}),
            "colons": ("text", {"data": f"{text}:{text}", "dictionary": self.url("dict.txt")}),
        }

    def options(self):
        secret = {"key": self.password, "endpoint_url": signed(self.web.url, self.password)}
        own = {"s3": secret, "http": {"headers": {"X-Token": self.query}}}
        return f"storage.options={json.dumps(own)}"


TASKS = {
    "audio": {"_name": "audio_pretraining", "max_tokens": 20000},
    "image": {"_name": "mae_image_pretraining", "input_size": 32, "batch_size": 4},
    "text": {"_name": "masked_lm", "tokens_per_sample": 24, "batch_size": 3},
}


@pytest.fixture
def places(corpus, web, tmp_path_factory):
    shutil.copytree(corpus, web.folder, dirs_exist_ok=True)
    (web.folder / "none.jsonl").write_text(list_text([Exclusion("train", "01.wav")]))
    (web.folder / "dict.txt").write_text("a 1\n")
    names = [str(path.relative_to(corpus / "image")) for path in corpus.glob("image/train/*/*")]
    (web.folder / "list.txt").write_text("\n".join(sorted(names)))
    return lambda *secrets: Places(corpus, web, tmp_path_factory.mktemp("places"), *secrets)


@pytest.fixture
def without_the_net(monkeypatch):
    """Errors are searched for the sake of plugins. Our own must not need it."""
    monkeypatch.setattr(TaskdataError, "__str__", Exception.__str__)


@pytest.mark.slow
@settings(max_examples=2)
@given(passwords, queries)
@example("hush@hush/hush", "sig=hush'hush")
def test_no_place_lets_a_secret_out(
    places, web, caplog, monkeypatch, without_the_net, password, query
):
    own = places(password, query)
    monkeypatch.setenv("TASKDATA_CACHE", str(cache := own.folder / "cache"))
    caplog.set_level(logging.DEBUG, "taskdata")
    for name, (mode, keys) in own.subtasks().items():
        # Each its own, or files that an earlier one has fetched would need no server.
        disk_cache = f"disk_cache: {{dir: {cache / name}, max_size: 1GB}}"
        storage = own.options(), f"storage={{retries: 0, {disk_cache}}}"
        arguments = TASKS[mode]["_name"], f"task={json.dumps({**TASKS[mode], **keys})}", *storage
        web.fault = own.admit
        task = make_task(*arguments)
        shown = [public_yaml(config_from(read_sources([], arguments[1:])))]
        for fault in (403, 404, "reset"):
            web.fault = lambda request, fault=fault: fault
            with pytest.raises(TaskdataError) as failure:
                make_task(*arguments) if mode == "text" else list(iterator(task))
            shown.append(str(failure.getrepr(style="native")))
        web.fault = own.admit
        with iterator(task) as batches:
            shown += [address for batch in batches for address in batches.addresses(batch)]
        assert_nowhere(*shown, caplog.text)
    assert_nowhere(cache)


@pytest.mark.slow
def test_no_command_lets_a_secret_out(places, web, corpus, tmp_path, train, capsys, monkeypatch):
    own, out = places("hush@hush/hush", "sig=hush'hush"), tmp_path / "out"
    out.mkdir()
    monkeypatch.chdir(out)
    monkeypatch.setenv("TASKDATA_CACHE", str(out / "cache"))
    web.fault, subtasks = own.admit, own.subtasks()
    (web.folder / "audio/train/03.wav").write_bytes(b"broken")
    extra = {name: {**TASKS[subtasks[name][0]], **subtasks[name][1]} for name in subtasks}
    arguments = [
        *(key for key in commands.small_run(corpus, out / "run") if not key.startswith("task.")),
        f"task.extra={json.dumps(extra)}",
        own.options(),
        "dataset={on_error: skip, num_workers: 1}",
        "optimization.max_update=2",
    ]
    outputs = [train(*arguments, "--debug").succeeded()]
    for command in [
        ["plan", *arguments],
        ["check", *arguments, "--workers=1", "--json"],
        ["preview", *arguments, f"--out={out}/page.html", "--json"],
        ["export", f"--run-dir={out}/run", f"--out={out}/export"],
        ["prepare", "audio", own.url("audio"), f"--out={out}/audio"],
        ["prepare", "image", own.url("image"), f"--out={out}/image"],
        ["prepare", "text", own.url("text"), f"--out={out}/text", "--workers=1"],
    ]:
        code = main(command)
        outputs.append("".join(capsys.readouterr()))
        assert code in (0, 1), outputs[-1]
    assert "03.wav" in outputs[2]
    assert_nowhere(*outputs, out)


@pytest.mark.parametrize("name", ["rows", "image_rows"])
def test_rows_that_are_signed_anew_are_the_same_data(places, web, name):
    found = []
    for query in ("X-Amz-Signature=hush-a", "X-Amz-Signature=hush-b"):
        own = places("hush", query)
        web.fault, (mode, keys) = own.admit, own.subtasks()[name]
        task = make_task(TASKS[mode]["_name"], f"task={json.dumps({**TASKS[mode], **keys})}")
        found.append((task.dataset("train").fingerprint(), frozen(list(iterator(task)))))
    assert found[0] == found[1]


@pytest.mark.slow
def test_worker_processes_read_signed_rows(places, web, batches_of, expected):
    own = places("hush", "sig=hush")
    web.fault, data = own.admit, own.subtasks()["rows"][1]["data"]
    batches_of("audio", data)  # From here on the index is cached, and holds no secret.
    process_map = "dataset={worker_type: process, num_workers: 1}"
    assert batches_of("audio", data, process_map) == expected("audio")


def test_rows_that_only_their_queries_tell_apart_are_each_read(corpus, web, batches_of, expected):
    paths = sorted(corpus.glob("audio/train/*"))
    shutil.copytree(corpus / "audio/train", web.folder, dirs_exist_ok=True)
    rows = (f"{web.url}/get?id={path.name}\t{soundfile.info(path).frames}\n" for path in paths)
    (web.folder / "train.tsv").write_text("/\n" + "".join(rows))
    web.fault = lambda request: f"{web.url}/{request.query[3:]}" if request.query else None
    assert batches_of("audio", web.folder / "train.tsv") == expected("audio")


@pytest.mark.parametrize("password", ["hush/hush+hush", "12/hush", "/hush", "hush@hush"])
def test_no_stores_failure_shows_a_login(web, tmp_path, monkeypatch, without_the_net, password):
    web.fault, shown = lambda request: 403, []
    monkeypatch.setenv("https_proxy", signed(web.url, password))
    with ftp.serving(tmp_path) as server:
        for url in (server.url.replace("me:open@", ""), "s3://bucket", "https://127.0.0.1:1"):
            settings = {"retries": 0, "options": {"s3": {"endpoint_url": web.url}}}
            store = open_storage(signed(f"{url}/a", password), settings)
            assert store.root == f"{url}/a"
            with pytest.raises(OutageError) as failure:
                store.read(store.root)
            shown.append(str(failure.getrepr(style="native")))
    assert f"PASS {password}" in server.commands
    assert "ClientHttpProxyError" in shown[-1]
    assert_nowhere(*shown)


LONG = signed("http://127.0.0.1:1/a.wav", "hush/hush" * 20, "sig=hush'hush")


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        ("a.tsv", f"/\na.wav\t1\n{LONG}\tmany\n", "task.data={}"),
        ("a.txt", f"a.wav 1\n{LONG}\t1\t2\n", "task.manifest={}"),
        ("a.txt", f"{LONG}\n", "task.manifest={}"),
        ("a.txt", f"{LONG}\n", "task.exclude={}"),
        ("a", "", f"task.batch_size={LONG}"),
        ("a", "", f"task.data=['{LONG}"),
        ("a", "", f"--data={LONG}"),
        ("a", "", LONG),
        ("a", "", "task.data=hf://hf_hush@a/b storage.options.hf.endpoint=http://127.0.0.1:1"),
    ],
    ids=range(9),
)
def test_what_is_refused_is_quoted_without_its_secrets(corpus, tmp_path, capsys, name, text, key):
    (tmp_path / name).write_text(text)
    keys = key.replace("{}", str(tmp_path / name)).split()
    run = "--task=audio_pretraining", f"task.data={corpus}/audio", "storage.retries=0"
    assert main(["plan", *run, *keys, "--debug"]) == 2
    assert_nowhere("".join(capsys.readouterr()))


@pytest.mark.slow
def test_a_hubs_token_that_its_client_refuses_is_not_shown(web, tmp_path):
    hub = {"HF_ENDPOINT": web.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    program = "from taskdata.modalities.text import tokenizer; tokenizer.fetch_tokenizer('a/b')"
    env = {**hub, "HF_TOKEN": "hf_hush\vhush", "HF_HUB_OFFLINE": "0"}
    message = commands.PythonJob(["-c", program], env=env, fresh=True).finish().output
    assert "Illegal header value <hidden>" in message
    assert_nowhere(message)


def test_a_hubs_token_is_hidden_in_any_key(monkeypatch):
    monkeypatch.setenv("TOKEN", token := "hf_" + (MARK * 9)[:34])
    keys = "task._name=masked_lm", f"task.text_column={token}", "task.label_column=${oc.env:TOKEN}"
    shown = public_yaml(config_from(read_sources([], keys)))
    assert "${oc.env:TOKEN}" in shown
    assert_nowhere(shown)


def test_a_files_name_cannot_steer_the_terminal(tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "a\x1b]0;title\x07\r\n\x9b\u202e"
    for number in range(3):
        files.write_image(tmp_path / f"data/{name}/{number}.png")
    (tmp_path / f"data/{name}/{name}.png").write_bytes(b"broken")
    (tmp_path / f"data/{name}.bin").write_bytes(b"other")
    keys = f"task.data={tmp_path}/data", "task.input_size=32"
    with pytest.raises(TaskdataError) as failure:
        list(iterator(make_task("mae_image_pretraining", *keys)))
    list(iterator(make_task("mae_image_pretraining", *keys, "dataset.on_error=skip")))
    outputs = [str(failure.value), *caplog.messages]
    assert r"a\x1b]0;title\x07\r\n" in outputs[0]
    assert r"a\x1b]0;title\x07\r\n" in outputs[-1]
    run = "--task=mae_image_pretraining", *keys
    for command in [
        ["plan", *run, "--debug"],
        ["check", *run, "--workers=1"],
        ["prepare", "image", f"{tmp_path}/data", f"--out={tmp_path}/{name}"],
    ]:
        main(command)
        output = "".join(capsys.readouterr())
        assert r"a\x1b]0;title" in output
        outputs += output.split("\n")
    assert all(line.isprintable() for line in outputs)
