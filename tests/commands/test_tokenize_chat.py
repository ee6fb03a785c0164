"""Chat data, against ids and masks that are worked out apart. `tests/torch` has real templates."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import tfshards
from tests.support import chat
from tests.support.chat import byte_tokenizer, expected, masked, talk, targets_of, write_lines

TALKS = chat.conversations(150)
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALLING = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content + '' }}{% for c in m.tool_calls %}{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}</s>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)


@pytest.fixture
def write(tmp_path, out):
    def write(*rows, template=chat.CHATML, **options):
        path = write_lines(tmp_path / "rows.jsonl", rows) if rows else options.pop("path")
        tokenizer = byte_tokenizer(tmp_path / "tokenizer", template)
        options = {"workers": 1, "overwrite": True, "tokenizer": tokenizer, **options}
        return tfshards.tokenize_chat(path, out, **options)

    return write


@pytest.mark.parametrize("template", [chat.CHATML, chat.TAGGED], ids=["untagged", "tagged"])
def test_ids_masks_and_origins_across_tasks_and_shards(template, write, sizes, tmp_path):
    sizes(block=500, task=3000)
    rows = [{"id": n, "messages": each} for n, each in enumerate(TALKS)]
    data = write(*rows, template=template, keep="id", shard_tokens=1000, workers=2)
    assert masked(data) == list(map(expected, TALKS))
    origins = [data.origin(n) for n in range(len(TALKS))]
    assert [(each["row"], each["id"]) for each in origins] == [(n + 1, n) for n in range(150)]
    lengths, manifest = sorted(len(expected(each)[0]) for each in TALKS), data.manifest
    assert manifest["format_version"] == 2
    assert manifest["num_targets"] == sum(sum(expected(each)[1]) for each in TALKS)
    assert list(manifest["lengths"].values()) == [lengths[n] for n in (0, 74, 134, 148, 149)]
    checksums = [shard["crc32c"] for shard in manifest["shards"]]
    sizes(block=1 << 20, task=1 << 20)
    again = write(*rows, template=template, keep="id", shard_tokens=1000)
    assert [shard["crc32c"] for shard in again.manifest["shards"]] == checksums


@pytest.mark.parametrize("template", [chat.CHATML, chat.TAGGED], ids=["untagged", "tagged"])
def test_choosing_the_targets(template, write):
    messages = talk("same", "same", "same", "same", "same", "same", "and then?")
    assert masked(write({"messages": messages}, template=template, train_on="last")) == [
        expected(messages, [5])
    ]
    assert write({"messages": messages}, template=template, train_on="all").loss_mask(0).all()
    messages[3]["weight"] = 0
    assert masked(write({"messages": messages}, template=template)) == [expected(messages, [1, 5])]


def test_each_layout(write):
    system = [{"role": "system", "content": "Be brief."}]
    sharegpt = [{"from": "human", "value": "a"}, {"from": "GPT", "value": "b"}]
    data = write(
        {"messages": talk("a", "b"), "prompt": "a"},
        {"conversations": sharegpt, "system": "Be brief."},
        {"instruction": "a", "input": "", "output": "b"},
        {"Instruction": "c", "Input": "d", "Output": "e", "history": [["a", "b"]]},
        {"prompt": "a", "completion": "b"},
        {"prompt": talk("a", "b", "c"), "completion": talk("", "d")[1:]},
    )
    assert masked(data) == [
        expected(talk("a", "b")),
        expected(system + talk("a", "b")),
        expected(talk("a", "b")),
        expected(talk("a", "b", "c\n\nd", "e")),
        expected(talk("a", "b")),
        expected(talk("a", "b", "c", "d"), [3]),
    ]
    layouts = {"Alpaca": 2, "ShareGPT": 1, "messages": 1, "prompt and completion": 2}
    assert data.manifest["layouts"] == layouts


@pytest.mark.parametrize("ending", ["json", "csv", "parquet"])
def test_each_format(ending, write, tmp_path):
    called = [*talk("q", ""), {"role": "tool", "content": "rain"}, *talk("", "Rain.")[1:]]
    called[1]["tool_calls"] = [CALL]
    rows = [{"messages": called, "tools": [CALL]}, {"messages": talk("a,\n", '"b"'), "tools": None}]
    wanted, path = masked(write(*rows, template=CALLING)), tmp_path / f"rows.{ending}"
    if ending == "json":
        path.write_text(json.dumps(rows, indent=1), "utf-8-sig", newline="\r\n")
    elif ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            cells = ([value and json.dumps(value) for value in row.values()] for row in rows)
            csv.writer(file).writerows([["Messages", "Tools"], *cells])
    assert masked(write(path=path, template=CALLING)) == wanted


def test_tool_calls_as_openai_and_sharegpt_write_them(write):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    answer = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    calling = {"from": "function_call", "value": json.dumps(CALL["function"])}
    data = write(
        {"messages": [*talk("q"), answer]},
        {"conversations": [{"from": "human", "value": "q"}, calling]},
        template=CALLING,
    )
    assert targets_of(data, 0) == targets_of(data, 1) == ['weather{"city": "Oslo"}</s>']


def test_nothing_of_a_row_is_lost_in_silence(write):
    data = write(
        {"prompt": "c", "input": "d", "response": "e", "history": [["a", "b"]]},
        {"instruction": "a", "input": "", "context": "b", "output": "c", "system_prompt": "s"},
        {"messages": talk("a", [{"type": "text", "text": "你"}, {"type": "text", "text": "好"}])},
        {"messages": talk("a", "", "b", "c"), "chat_template_kwargs": {"tools": None}},
    )
    assert masked(data) == [
        expected(talk("a", "b", "c\n\nd", "e"), [3]),
        expected([{"role": "system", "content": "s"}, *talk("a\n\nb", "c")]),
        expected(talk("a", "你好")),
        expected(talk("a", "", "b", "c")),
    ]
    assert data.manifest["noted"] == {"empty_answers": 1}
    with pytest.raises(tfshards.InputError, match="drops the text of message 1"):
        write(
            {"messages": talk("a", "你好")}, template=chat.CHATML.replace("content", "content[0]")
        )
    old = {"role": "assistant", "function_call": CALL["function"]}
    data = write({"messages": [*talk("q"), old], "functions": [CALL["function"]]}, template=CALLING)
    assert targets_of(data) == ['weather{"city": "Oslo"}</s>']
    twice = {"role": "assistant", "content": "weather", "tool_calls": [CALL, CALL]}
    only_first = CALLING.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
    with pytest.raises(tfshards.InputError, match="drops a tool call of message 2"):
        write({"messages": [*talk("q"), twice]}, template=only_first)


def test_a_base_model(write):
    data = write(
        {"prompt": "2+2=", "completion": "4"},
        {"prompt": "2+2=", "completion": "4</s>"},
        {"instruction": "Add.", "input": "2+2", "output": "4"},
        template=None,
    )
    assert masked(data)[:2] == [([*b"2+2=4", 258], [False] * 4 + [True] * 2)] * 2
    assert targets_of(data, 2) == ["4</s>"]
    assert bytes(data.document(2)[:-2].tolist()).endswith(b"### Input:\n2+2\n\n### Response:\n")
    assert masked(write({"prompt": "2+2=", "completion": "4"}, chat_template="none")) == masked(
        write({"prompt": "2+2=", "completion": "4"}, template=None)
    )
    with pytest.raises(tfshards.InputError, match="needs a chat template"):
        write({"messages": talk("a", "b")}, template=None, bad_rows="skip")


def test_a_token_that_overlaps_the_answer_is_a_target(tmp_path, out):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "Say hel", "completion": "lo world"}])
    data = tfshards.tokenize_chat(path, out, tokenizer="gpt2", chat_template="none")
    assert masked(data) == [([25515, 23748, 995, 50256], [False, True, True, True])]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": talk("a")}, "no target"),
        ({"messages": []}, "is empty"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "unknown role 'wizard'"),
        ({"messages": [{"role": "user"}]}, 'no "content"'),
        ({"messages": talk("a", 7)}, "not text"),
        ({"messages": talk("a", "\ud83d")}, "half of a character"),
        ({"messages": talk([{"type": "image_url"}], "b")}, "only text"),
        ({"messages": talk("boom", "b")}, "template refuses it: No booms"),
        ({"messages": [*talk("a"), {**talk("", "")[1], "tool_calls": [CALL]}]}, "drops a tool"),
        ({"text": "a"}, "use `tfshards tokenize`"),
    ],
)
def test_a_bad_row(row, problem, write):
    template = "{{ raise_exception('No booms') if messages[0].content == 'boom' }}" + chat.CHATML
    rows = [{"messages": talk("a", "b")}, row, {"messages": talk("c", "d")}]
    with pytest.raises(tfshards.InputError, match=rf"rows\.jsonl, line 2: .*{problem}"):
        write(*rows, template=template)
    data = write(*rows, template=template, bad_rows="skip")
    assert masked(data) == [expected(talk("a", "b")), expected(talk("c", "d"))]
    assert (data.manifest["skipped"], data.origin(1)["row"]) == ({"bad_rows": 1}, 3)


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ ''.__class__.__mro__ }}", "no template may do"),
        ("{{ messages.clear() }}", "no template may do"),
        ("{{ 'a' * 10**12 }}", "writes over"),
        ("{{ 9**(9**9) }}", "makes a number"),
        ("{% for a in range(999) %}{{ 'a' * 999 }}{% endfor %}", "writes over"),
        ("{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", "steps"),
        (
            "{% set n = namespace(a='a') %}"
            "{% for _ in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
            "writes over",
        ),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "steps"),
        ("{% if %}", "line 1: this is no valid Jinja"),
    ],
)
def test_a_template_is_kept_in_bounds(template, problem, write, monkeypatch):
    monkeypatch.setattr("tfshards._stages.chat.costs.MAX_CHARACTERS", 100_000)
    monkeypatch.setattr("tfshards._stages.chat.sandbox.MAX_STEPS", 5000)
    with pytest.raises(tfshards.Error, match=problem):
        write({"messages": talk("a", "b")}, template=template, bad_rows="skip")


def test_spans_that_are_not_certain_are_refused(write):
    backwards = chat.CHATML.replace("in messages", "in messages | reverse")
    with pytest.raises(tfshards.InputError, match="cannot be found with certainty"):
        write({"messages": talk("a", "b", "c", "d")}, template=backwards)


def test_a_template_that_treats_some_contents_in_its_own_way(write):
    template = chat.CHATML.replace("m.content", "m.content | trim | replace('x', 'ex')")
    rows = ({"messages": talk("a", each)} for each in (" b\n", "x y", "b", " "))
    data = write(*rows, template=template)
    found = [targets_of(data, n) for n in range(4)]
    assert found == [[f"{each}<|im_end|>\n"] for each in ("b", "ex y", "b", "")]


def test_choosing_the_template_its_date_and_its_variables(write, tmp_path):
    row = {"messages": talk("a", "b")}
    dated = "{{ strftime_now('%d %b %Y') }} {{ mood }}" + chat.CHATML
    named = [{"name": "default", "template": chat.CHATML}, {"name": "dated", "template": dated}]
    options = {"template": named, "chat_template": "dated", "template_vars": '{"mood": "ok"}'}
    assert bytes(write(row, **options).tokens(0, 14).tolist()) == b"01 Jan 2026 ok"
    assert bytes(write(row, date="2030-02-03", **options).tokens(0, 6).tolist()) == b"03 Feb"
    assert masked(write(row, template=named)) == [expected(row["messages"])]
    (tmp_path / "own.jinja").write_text(chat.CHATML, "utf-8-sig", newline="\r\n")
    assert masked(write(row, template=dated, chat_template=tmp_path / "own.jinja")) == [
        expected(row["messages"])
    ]
    with pytest.raises(tfshards.OptionError, match="it has default, dated"):
        write(row, template=named, chat_template="other")


def test_a_holdout_divides_by_content(write):
    rows = [{"messages": each} for each in TALKS]
    train, held = (masked(write(*rows, holdout=0.3, split=n)) for n in ("train", "validation"))
    assert sorted(train + held) == sorted(map(expected, TALKS))
    assert 20 < len(held) < 65
    assert not any(each in train for each in held)


@pytest.mark.usefixtures("small_tasks")
def test_masks_survive_appending_resharding_and_exporting(tmp_path):
    wanted, data = list(map(expected, TALKS)), chat.chat_dataset(tmp_path, TALKS[:100])
    more = write_lines(tmp_path / "more.jsonl", ({"messages": each} for each in TALKS[100:]))
    options = {"tokenizer": tmp_path / "tokenizer", "keep": "id", "append": True, "workers": 1}
    with pytest.raises(tfshards.InputError, match="its train_on is"):
        tfshards.tokenize_chat(more, data, train_on="last", **options)
    data = tfshards.tokenize_chat(more, data, **options)
    assert masked(data) == wanted
    plain = tfshards.tokenize(iter(["ab"]), tmp_path / "plain", tokenizer=tmp_path / "tokenizer")
    wanted.append(([97, 98, 258], [True] * 3))
    options = {"record_tokens": 17, "shard_tokens": 900, "store_as": "bytes", "workers": 1}
    both = tfshards.reshard([data, plain], tmp_path / "both", **options)
    assert masked(both) == wanted
    shuffled = masked(tfshards.reshard(both, tmp_path / "shuffled", seed=1, **options))
    assert shuffled != wanted
    assert sorted(shuffled) == sorted(wanted)
    tfshards.export(both, tmp_path / "npy", to="npy")
    assert np.load(tmp_path / "npy/loss_mask.npy").tolist() == [x for _, m in wanted for x in m]
    for command in (tfshards.reshard, tfshards.adopt):
        with pytest.raises(tfshards.InputError, match="loss mask, which would be lost"):
            command(data.files, tmp_path / "loose", token_key="text")


def test_what_the_commands_print(run, tmp_path):
    byte_tokenizer(tmp_path / "tokenizer")
    line = json.dumps({"messages": talk("a", "<b>")}).encode()
    flags = ["--tokenizer=tokenizer", "--out_dir=out"]
    summary = run("tokenize-chat", "-", *flags, stdin=line).stdout
    assert (
        "Layout: messages (1).\nTargets: 5, 20.0% of the tokens.\nLengths: shortest 25," in summary
    )
    assert "assistant\n⟦<b><|im_end|>\n⟧" in str(tfshards.head(tmp_path / "out"))
    page = tfshards.open(tmp_path / "out")._repr_html_()
    assert "assistant\n<mark>&lt;b&gt;&lt;|im_end|&gt;\n</mark>" in page


@pytest.mark.parametrize("row", [{"messages": talk("a", "b")}, {"prompt": "a", "completion": "b"}])
def test_tokenize_points_here(row, tmp_path, out):
    with pytest.raises(tfshards.InputError, match=r"`tfshards tokenize-chat` takes\.$"):
        tfshards.tokenize(write_lines(tmp_path / "a.jsonl", [row] * 2), out)
