"""No password, token or signature is shown or stored."""

import json
from pathlib import Path

import pytest

import tfshards
from tests.support.chat import byte_tokenizer, talk
from tests.support.jobs import files_of

SECRET = "hunter2"
TEXT = "See https://me:mine@example.org/a?b=c"  # A user's own text, which must stay as it is.
PLUGIN = """
import sys
mindrecord_schema = {"x": {"type": "int32"}}
mindrecord_task_number = lambda: 1
mindrecord_dict_data = lambda task: [{"x": len(sys.argv[1])}]
"""


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        *[
            (f"http://{login}@host/a@b", "http://host/a@b")
            for login in ("me:pw", "token", ":pw", "token:", "me@mail.org:pw", "me:1234", "me::a")
        ],
        *[
            (f"sftp://me:{password}@host:22/a", "sftp://host:22/a")
            for password in ("p@w", "p:w", "p/w", "/pw", "p?w", "p#w", "p w", "1 2", "p'\"%40é")
        ],
        ("HTTPS://token@host/a?Sig=x", "HTTPS://host/a"),
        ("http://me:pw@[::1]:80/a", "http://[::1]:80/a"),
        ("https://host/a b.txt?sig=x/y", "https://host/a b.txt"),
        ("https://host/a?as=b c.txt&sig=x", "https://host/a"),
        ("https://host:80?to=a@b", "https://host:80"),
        ("az://box/a?sv=1&sig=x", "az://box/a"),
        ("zip://a.txt::https://token@host/a.zip?sig=x", "zip://a.txt::https://host/a.zip"),
        ("simplecache::ftp://me:pw@host/a", "simplecache::ftp://host/a"),
        *[
            (url, url)
            for url in (
                "abfs://container@account.dfs.core.windows.net/a",
                "hf://datasets/owner/x@revision/a",
                "hf://gpt2@main/tokenizer.json",
                "github://owner:repository@main/a",
                "sftp://me@host/a",
                "http://host:80/a@b",
                "http://[::1]:80/a@b",
                "s3://bucket/a:b@c/part-?.txt",
                "s3://bucket/a?versionId=1",
                "zip://a.txt::/data/a@b.zip",
                "gs://bucket",
            )
        ],
    ],
)
def test_a_url_in_a_message(given, shown):
    for message in ("{0}", "{0}: denied to me@mail.org.", "{0} is not '{0}', or is it?"):
        assert str(tfshards.Error(message.format(given))) == message.format(shown)


@pytest.fixture
def command(call, tmp_path, monkeypatch):
    """Runs a command, and returns what it printed, which must hold no secret."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, fails=False):
        done = call(*arguments, code=(1, 2) if fails else 0)
        printed = done.stdout + done.stderr
        assert SECRET not in printed
        return printed

    return command


def assert_none_stored(folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        assert SECRET.encode() not in path.read_bytes(), path
        if path.name == "manifest.json" and (data := tfshards.open(path.parent)).manifest["files"]:
            documents = range(data.num_documents if data.manifest["kind"] == "tokens" else 0)
            assert SECRET not in str([data.origin(number) for number in documents])


@pytest.mark.parametrize("login", [f"me:{SECRET}", SECRET])
def test_no_command_shows_or_stores_the_password_of_a_url(login, cloud, command, sizes, tmp_path):
    sizes(500, 1000)  # The run that fails then leaves receipts.
    web = cloud.web.replace("://", f"://{login}@")
    line = json.dumps({"text": TEXT, "url": TEXT, "n": 1, "messages": talk("Hi", "Ho")}) + "\n"
    byte_tokenizer(tmp_path / "tokenizer")
    cloud.put(files_of(tmp_path / "tokenizer"), "tokenizer")
    inputs = {
        "a.jsonl": 9 * line,
        "b.jsonl": line,
        "bad.jsonl": 9 * line + "{",
        "ids.bin": "\1\2\3\4",
    }
    cloud.put({name: text.encode() for name, text in inputs.items()}, "in")
    tokenizer, lines = f"--tokenizer={web}/tokenizer/tokenizer.json", f"{web}/in/a.jsonl"

    def write(name, *arguments, **options):
        command(*arguments, f"--out_dir={name}", "--workers=1", **options)

    write("text", "tokenize", f"{lines}?sig={SECRET}", tokenizer, "--keep=url")
    write("text", "tokenize", f"{web}/in/b.jsonl", tokenizer, "--keep=url", "--append")
    write("unfinished", "tokenize", lines, f"{web}/in/bad.jsonl", tokenizer, fails=True)
    write("chat", "tokenize-chat", lines, tokenizer)
    write("rows", "import-table", lines, "--columns=text,n", "--index_fields=n")
    write("arrays", "import-memmap", f"x={web}/in/ids.bin", "--dtype=x:uint16")
    write("ids", "import-tokens", f"{web}/in/ids.bin", "--dtype=uint16")
    command("inspect", "unfinished", "--json")
    for name in ("text", "rows"):
        cloud.put(files_of(tmp_path / name), name)
        url = f"{web}/{name}"
        shard = tfshards.open(url).files[0]
        for source in (url, shard):
            command("inspect", source, f"--html={name}.html")
            command("inspect", source, "--json")
            command("verify", source)
            command("head", source)
        assert TEXT in command("head", url)
        write(f"{name}-copy", "reshard", url)
        write(f"{name}-adopted", "adopt", shard, fails=True)
        for to in ("parquet", "npy", "hdf5", "dali"):
            write(f"{name}-{to}", "export", url, f"--to={to}")
        plan = tfshards.Plan(
            url, global_batch_size=2, seq_len=8 if name == "text" else None, seed=0
        )
        plan.save(f"{name}.json")
        command("trace", f"{name}.json", "--step=0", "--json")
        shown = [tfshards.inspect(url), tfshards.inspect(plan, html=f"{name}-plan.html")]
        shown += [
            tfshards.trace(plan, 0, json=True),
            tfshards.trace(plan, document=0, html="t.html"),
        ]
        assert SECRET not in str([(each, each._repr_html_()) for each in shown])
        assert TEXT in str(shown[-1])
    assert TEXT in command("query", f"{web}/rows", "--field=n", "--value=1")
    write("packs", "pack", f"{web}/text", "--seq_len=64")
    write("documents", "reshard", f"{web}/rows", "--token_key=n", "--document_per_record")
    command("head", f"{web}/missing", fails=True)
    command(f"{web}/text", fails=True)
    assert_none_stored(tmp_path)


def test_a_plugins_arguments_are_told_apart_but_not_kept(command, tmp_path, out):
    (tmp_path / "mr_api.py").write_text(PLUGIN)

    def convert(key, *flags, **options):
        return command("convert", ".", "--out_dir=out", "--version=1", *flags, "--", key, **options)

    convert(SECRET)
    assert "args changed" in convert(f"{SECRET}!", fails=True)
    for key in (SECRET, f"{SECRET}!", f"{SECRET}!"):
        convert(key, "--append")
    assert [row["x"] for row in tfshards.open(out)] == [7, 8]
    assert_none_stored(tmp_path)


def test_what_earlier_releases_stored_is_not_shown_or_copied(cloud, command, tmp_path):
    web, old = cloud.web.replace("://", f"://{SECRET}@"), tmp_path / "old"
    cloud.put(files_of(byte_tokenizer(tmp_path / "t")) | {"a.txt": b"Some text."}, "in")
    (tmp_path / "mr_api.py").write_text(PLUGIN)
    tokenizer = f"{web}/in/tokenizer.json"
    text = tfshards.tokenize(f"{web}/in/a.txt", old / "text", tokenizer=tokenizer, workers=1)
    rows = tfshards.convert(".", old / "rows", args=[SECRET], version="1")
    # Those releases stored a URL's token and a plug-in's arguments as they were given.
    rows.manifest["recipe"]["options"]["args"] = [SECRET]
    del rows.manifest["recipe"]["options"]["args_sha256"]
    for data in (text, rows):
        content = json.dumps({k: v for k, v in data.manifest.items() if k != "checksum"})
        Path(data.path, "manifest.json").write_text(content.replace(cloud.web, web))
    for name in ("text", "rows"):
        assert SECRET in (old / name / "manifest.json").read_text()
        command("inspect", f"old/{name}", f"--html=new/{name}.html")
        command("inspect", f"old/{name}", "--json")
        command("reshard", f"old/{name}", f"--out_dir=new/{name}", "--workers=1")
    plan = tfshards.Plan(old / "text", global_batch_size=1, seq_len=4, seed=0)
    assert SECRET not in str(tfshards.trace(plan, 0))
    assert_none_stored(tmp_path / "new")
    convert = "convert", ".", "--out_dir=old/rows", "--version=1"
    assert "args changed" in command(*convert, "--", "other", fails=True)
    for flags in ([], ["--append"]):
        assert "1 record in" in command(*convert, *flags, "--", SECRET)
