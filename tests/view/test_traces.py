"""`tfshards trace`, against the batches and the input files."""

import json
from pathlib import Path

import pytest

import tfshards
from tests.support.corpus import WORDS, ids_of, word_tokenizer, write_lines
from tests.support.datasets import token_dataset
from tfshards import Plan

HOSTILE = '<script>alert(1)</script> \x1b[2J "$x$"'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = word_tokenizer(folder) | {"keep": "id", "shard_tokens": 1000, "record_tokens": 64}

    def add(name, file, count):
        write_lines(folder / f"{name}-in/{file}.jsonl", count)
        return tfshards.tokenize(folder / f"{name}-in", folder / name, append=True, **options)

    sources = [add("web", "m", 150), add("code", "c", 60)]
    plan = Plan(sources, global_batch_size=4, seed=0, seq_len=8, max_seq_len=16).skip(7, 3)
    add("web", "a", 50)
    plan = plan.change(20, source=sources, seq_len=16, global_batch_size=6)
    plan.exclude(30, sources[0], range(0, 200, 2)).save(folder / "plan.json")
    return folder


@pytest.mark.parametrize("step", [0, 25, 41_200])
def test_a_step_leads_to_the_files_and_lines(step, folder):
    rows = tfshards.trace(folder / "plan.json", step)
    batch = next(iter(tfshards.numpy.train_batches(folder / "plan.json", start_step=step)))
    assert [row["text"] for row in rows] == [
        " ".join(WORDS[n] for n in ids) for ids in batch["inputs"]
    ]
    for row, inputs in zip(rows, batch["inputs"].tolist(), strict=True):
        data, ids = tfshards.open(row["dataset"]), []
        for each in row["documents"]:
            origin, begins = each["origin"], data.document_range(each["number"])[0]
            record = json.loads(Path(origin["file"]).read_text().splitlines()[origin["row"] - 1])
            ids += ids_of(record["text"])[each["start"] - begins : each["stop"] - begins]
            assert record["id"] == origin["id"]
            is_listed = data.path.endswith("web") and each["number"] % 2 == 0
            assert each["excluded"] == (step >= 30 and is_listed)
            assert f"{origin['file']}:{origin['row']}, id=" in str(rows)
        assert ids == inputs


def test_at_which_steps_a_document_comes(folder):
    plan, data = Plan.load(folder / "plan.json"), tfshards.open(folder / "web")
    rows = [(step, each) for step in range(12, 300) for each in plan.examples(step)]
    for number in (0, 77, 149, 150, 190):
        comes = (
            next((s for s, e in rows if e.dataset == data.path and e.start <= token < e.stop), None)
            for token in range(*data.document_range(number))
        )
        found = tfshards.trace(plan, 12, document=number, dataset=data)
        assert {row["step"] for row in found} == set(comes) - {None}
        assert all(number in [each["number"] for each in row["documents"]] for row in found)
    ended = plan.change(1, source=folder / "code").change(20, source=folder / "code")
    assert "comes at no step from 1 on" in str(tfshards.trace(ended, 1, document=3, dataset=data))


def test_the_command_needs_no_tensorflow(folder, run, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError")  # It hides the installed one.
    printed = run("trace", folder / "plan.json", "--step=3", "--json").stdout
    assert json.loads(printed) == tfshards.trace(folder / "plan.json", 3)


def test_users_text_stays_text(tmp_path, out):
    (tmp_path / "<b>.jsonl").write_text(json.dumps({"text": HOSTILE * 9, "<i>": HOSTILE}))
    data = tfshards.tokenize(tmp_path / "<b>.jsonl", out, keep="<i>")
    plan = Plan(data, global_batch_size=1, seed=0, seq_len=64)
    found = tfshards.trace(plan, 0, html=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" in str(found)
    assert not any(each in page for each in ("<script", "<b>", "<i>", "\x1b"))
    assert "\x1b" not in str(found)
    with pytest.raises(tfshards.OptionError, match="is no page of tfshards"):
        tfshards.trace(plan, 0, html=tmp_path / "<b>.jsonl")


def test_rows_and_tokens_with_no_origins(tmp_path):
    rows = ({"n": n, "blob": b"\xff", "ids": [n, n]} for n in range(50))
    data = tfshards.write(rows, tmp_path / "rows", workers=1)
    plan = Plan(data, global_batch_size=5, seed=0).exclude(0, data, [7])
    (row,) = found = tfshards.trace(plan, document=7, json=True, html=tmp_path / "page.html")
    assert plan.examples(row["step"])[row["row"]].start == 7 and row["excluded"]
    assert json.loads(str(found))[0]["origin"] == row["origin"]
    assert json.loads(str(found))[0]["values"] == {"n": 7, "blob": "/w==", "ids": [7, 7]}
    assert "record 7 (excluded)" in str(tfshards.trace(plan, row["step"]))
    ids = token_dataset(tmp_path / "ids", range(9), starts=[3])
    text = str(tfshards.trace(Plan(ids, global_batch_size=1, seed=0, seq_len=8), 0))
    assert "0 1 2 3 4 5 6 7" in text and "Document 0: no origin is recorded" in text


def test_mistakes(folder):
    for arguments, message in [
        ({}, "step or a document is needed"),
        ({"document": 1}, "dataset is needed"),
        ({"document": 60, "dataset": folder / "code"}, "from 0 to 59"),
        ({"step": -1}, "step must be"),
    ]:
        with pytest.raises(tfshards.OptionError, match=message):
            tfshards.trace(folder / "plan.json", **arguments)
    with pytest.raises(tfshards.OptionError, match="trace needs a plan"):
        tfshards.trace(folder / "web", 0)
