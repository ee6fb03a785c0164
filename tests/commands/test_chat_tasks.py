"""Preference pairs, rated answers, prompts, and conversations as rows."""

import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

import tfshards
from tests.support.chat import byte_tokenizer, expected, masked, talk, write_lines

SYSTEM = [{"role": "system", "content": "S"}]
ASKED = talk("q", "a", "r")
HUMAN = "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant:"


def said(text):
    return [{"role": "assistant", "content": text}]


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[each["role"]], "value": each["content"]} for each in messages]


def prompt_ids(messages):
    return [*expected(messages)[0], 256, *b"assistant\n"]


def answer_ids(text):
    return [*text.encode(), 257, 10]


def rows_of(data):
    plain = lambda value: value.tolist() if hasattr(value, "tolist") else value  # noqa: E731
    return [{key: plain(value) for key, value in data[n].items()} for n in range(len(data))]


@pytest.fixture
def make(tmp_path):
    tokenizer = byte_tokenizer(tmp_path / "tokenizer")

    def run(rows, name="out", **options):
        path = write_lines(tmp_path / f"{name}.jsonl", rows) if isinstance(rows, list) else rows
        options = {"tokenizer": tokenizer, "workers": 1, "overwrite": True} | options
        return tfshards.tokenize_chat(path, tmp_path / name, **options)

    return run


INSIDE = {"chosen": ASKED + said("yes"), "rejected": ASKED + said("yet")}
TEXTS = {"chosen": "yes", "rejected": "yet"}
LISTS = {"chosen": said("yes"), "rejected": said("yet")}
PAIRS = {
    "separate": ({"prompt": ASKED, **LISTS}, ASKED),
    "inside": (INSIDE, ASKED),
    "text prompt, and inside": ({"prompt": "q", **INSIDE}, ASKED),
    "prompt repeated": ({"prompt": ASKED, **INSIDE}, ASKED),
    "system apart": ({"prompt": SYSTEM, **INSIDE}, SYSTEM + ASKED),
    "cells": ({key: json.dumps(value) for key, value in INSIDE.items()}, ASKED),
    "ShareGPT": (
        {"conversations": sharegpt(ASKED)} | {k: sharegpt(v)[0] for k, v in LISTS.items()},
        ASKED,
    ),
    "hh-rlhf": ({"chosen": f"{HUMAN} yes", "rejected": f"{HUMAN} yet"}, ASKED),
    "hh-rlhf, apart": ({"prompt": HUMAN, "chosen": " yes", "rejected": " yet"}, ASKED),
    "Orca": ({"system": "S", "question": "q", **TEXTS}, SYSTEM + talk("q")),
    "Orca, by Argilla": ({"system": "", "input": "q", **TEXTS}, talk("q")),
    "Alpaca": ({"instruction": "q", "input": "i", **TEXTS}, talk("q\n\ni")),
    "texts": ({"Prompt": "r", "history": [["q", "a"]], **TEXTS}, ASKED),
    "OpenAI": (
        {"input": {"messages": ASKED}}
        | {"preferred_output": said("yes"), "non_preferred_output": said("yet")},
        ASKED,
    ),
}


@pytest.mark.parametrize("layout", PAIRS)
def test_every_layout_of_pairs(make, layout):
    row, asked = PAIRS[layout]
    prompt, yes, yet = prompt_ids(asked), answer_ids("yes"), answer_ids("yet")
    assert rows_of(make([row])) == [{"prompt_ids": prompt, "chosen_ids": yes, "rejected_ids": yet}]
    assert rows_of(make([row], task="prompts")) == [{"prompt_ids": prompt}]
    assert rows_of(make([row], task="rated")) == [
        {"prompt_ids": prompt, "completion_ids": yes, "label": True},
        {"prompt_ids": prompt, "completion_ids": yet, "label": False},
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "completion": said("no"), "label": False},
        {"prompt": "r", "history": [["q", "a"]], "completion": "no", "kto_tag": "False"},
        {"conversations": sharegpt(ASKED + said("no")), "kto_tag": False},
        {"instruction": "r", "history": [["q", "a"]], "output": "no", "kto_tag": False},
    ],
)
def test_only_the_last_answer_is_rated(make, row):
    assert rows_of(make([row])) == [
        {"prompt_ids": prompt_ids(ASKED), "completion_ids": answer_ids("no"), "label": False}
    ]


def test_a_cell_holds_messages_or_an_answer_in_json(make, tmp_path):
    answers = ['[{"value": 1}]', '[{"role": "cook"}]', json.dumps(talk("q", "a"))]
    rows = [(json.dumps(ASKED), json.dumps(said("yes"))), ("q", json.dumps(said("yes")))]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), *rows, *(("q", a) for a in answers)])
    wanted = [
        expected(ASKED + said("yes"), {3}),
        *(expected(talk("q", a)) for a in ["yes", *answers]),
    ]
    assert masked(make(tmp_path / "a.csv")) == wanted
    (pair,) = rows_of(make([{"prompt": "q", "chosen": answers[0], "rejected": answers[1]}]))
    assert [pair["chosen_ids"], pair["rejected_ids"]] == list(map(answer_ids, answers[:2]))


def test_plain_text_gets_bos_and_eos(make):
    plain = {"chat_template": "none", "bos": "<|im_start|>"}
    pair = {
        "prompt_ids": [256, *b"It is"],
        "chosen_ids": [*b" a", 258],
        "rejected_ids": [*b" b", 258],
    }
    apart = {"prompt": "It is", "chosen": " a", "rejected": " b"}
    whole = {"chosen": "It is a", "rejected": "It is b"}
    assert rows_of(make([apart, whole], **plain)) == [pair, pair]
    assert rows_of(make([{"prompt": "It"}], **plain)) == [{"prompt_ids": [256, *b"It"]}]
    transcripts = make([PAIRS["hh-rlhf"][0]], task="prompts", **plain)
    assert rows_of(transcripts) == [{"prompt_ids": [256, *HUMAN.encode()]}]
    with pytest.raises(tfshards.InputError, match=r"line 1: .*--chat_template=none"):
        make([whole])
    with pytest.raises(tfshards.InputError, match="--holdout_key"):
        make([whole], holdout=0.5, **plain)


@pytest.mark.parametrize(
    ("rows", "task"),
    [
        ([{"prompt": "q", **INSIDE, "messages": INSIDE["chosen"]}], "preference"),  # UltraFeedback
        ([{"messages": INSIDE["chosen"], "rejected_response": "yet"}], "preference"),
        ([{"messages": talk("q", "a"), "label": False}], "rated"),
        ([{"prompt": "q", "completion": "a", "label": n} for n in (1, 0)], "rated"),
        ([{"prompt": "q", "completion": "a", "label": True}], "rated"),
        ([{"prompt": "Is it?", "completion": "No.", "label": False}], "rated"),
        ([{"messages": ASKED}], "prompts"),
    ],
)
def test_rows_that_suit_two_tasks_are_refused(make, rows, task):
    with pytest.raises(tfshards.InputError, match=f"out.jsonl: .*--task={task}.*--task=sft"):
        make(rows, bad_rows="skip")
    assert make(rows, task=task).manifest["tokenizer"]["task"] == task
    assert make(rows, task="sft").num_documents == len(rows)


def test_classes_and_an_unanswered_row_leave_conversations_alone(make):
    rows = [{"messages": talk("q", "a"), "label": n} for n in (0, 1, 2)]
    assert make([*rows, {"messages": ASKED}]).num_documents == 4


@pytest.mark.parametrize(
    ("first", "later", "task"),
    [
        ({"messages": talk("q", "a")}, {"messages": talk("q", "a"), "label": False}, "rated"),
        ({"messages": talk("q", "a")}, PAIRS["ShareGPT"][0], "preference"),
        ({"prompt": "q"}, {"prompt": "q", "completion": "a"}, "sft"),
    ],
)
def test_a_later_row_of_another_task_stops_a_guess(make, tmp_path, first, later, task):
    write_lines(tmp_path / "a.jsonl", [first]), write_lines(tmp_path / "b.jsonl", [later])
    with pytest.raises(tfshards.InputError, match=f"b.jsonl, line 1: .*--task={task}"):
        make(tmp_path / "?.jsonl", bad_rows="skip")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "q", "chosen": "a"}, {}, 'line 1: no "chosen" and "rejected"'),
        ({"chosen": talk("q", "a"), "rejected": talk("r", "a")}, {}, "the same prompt"),
        ({"ask": "q", **LISTS}, {}, "the same prompt"),
        ({"prompt": "q", "chosen": str(said("a")), "rejected": "b"}, {}, "JSON list.*Parquet"),
        ({"prompt": "q", **TEXTS, "images": ["a.png"]}, {}, "images"),
        ({"prompt": "q", "images": ["a.png"]}, {}, "images"),
        ({"prompt": "q", "completion": "a", "label": 3}, {"task": "rated"}, "label is 3"),
        ({"prompt": talk("q", "a")}, {}, "ends with a message of the assistant"),
        ({"prompt": talk("q", "a"), **TEXTS}, {}, "ends with a message of the assistant"),
        ({"system": "S", "chosen": said("a"), "rejected": "b"}, {}, "the same prompt"),
        ({"prompt": "q", "answer": "a"}, {}, "out.jsonl: .*--keep=answer"),
        ({"prompt": '[{"role": "asker", "content": "q"}]', **TEXTS}, {}, "unknown role"),
        ({"problem": "q", "solution": "s", "answer": "a"}, {}, "--keep=answer,solution"),
        ({"question": "q", "response": "a"}, {}, 'name the two "prompt" and "completion"'),
        ({"prompt": "q", **TEXTS}, {"train_on": "all"}, "for --task=sft"),
        ({"prompt": "q", **TEXTS}, {"each_turn": True}, "each_turn is for"),
        ({"prompt": "q", **TEXTS}, {"too_long": "skip"}, "needs --max_length"),
        ({"prompt": "q", **TEXTS}, {"max_length": 5}, "line 1: an example has 25 tokens"),
        ({"prompt": "q"}, {"max_length": 5, "too_long": "truncate"}, "cannot truncate"),
        ({"prompt": "q"}, {"keep": "prompt_ids"}, "get anyway"),
        ({"messages": talk("q", "a")}, {"num_shards": 2}, "--as_rows"),
    ],
)
def test_refusals(make, row, options, message):
    with pytest.raises(tfshards.Error, match=message):
        make([row], **options)


def test_conversations_as_rows_and_by_turn(make, tmp_path):
    messages = talk("q", "a", "r", "b", "s", "c")
    messages[3]["weight"] = 0
    rows = [{"messages": messages, "id": 7}]
    ids, mask = expected(messages, {1, 5})
    assert rows_of(make(rows, as_rows=True)) == [{"input_ids": ids, "loss_mask": mask}]
    shown = repr(tfshards.head(tmp_path / "out"))
    assert re.findall("⟦(.)<", shown) == ["a", "c"] and "loss_mask: 6 targets" in shown
    turns = [expected(messages[:2]), expected(messages, {5})]
    documents = make(rows, each_turn=True, keep="id")
    assert masked(documents) == turns
    assert [documents.origin(n)["id"] for n in (0, 1)] == [7, 7]
    assert rows_of(make(rows, each_turn=True, as_rows=True, keep="id")) == [
        {"input_ids": ids, "loss_mask": mask, "id": 7} for ids, mask in turns
    ]
    prompts = make(rows, task="prompts", each_turn=True)
    assert rows_of(prompts) == [{"prompt_ids": prompt_ids(messages[:n])} for n in (1, 5)]


def test_rows_of_conversations_count_their_targets(make, tmp_path):
    options = {"as_rows": True, "overwrite": False, "append": True}
    for answer in ("a", "bcd"):
        make(
            write_lines(tmp_path / f"{answer}.jsonl", [{"messages": talk("q", answer)}]), **options
        )
    assert re.search(r"Targets:? +8, 16.7% of the tokens", repr(tfshards.inspect(tmp_path / "out")))
    first = tfshards.open(tmp_path / "out", version=1).manifest
    assert first["mask_counts"] == {"targets": 3, "tokens": 23}


def test_max_length(make):
    rows = [
        {"prompt": q, "chosen": a, "rejected": "n"} for q, a in ["qy", ("q", "yes"), ("qqqq", "y")]
    ]
    limit = len(prompt_ids(talk("q"))) + 3
    skipped = make(rows, max_length=limit, too_long="skip")
    assert (len(skipped), skipped.manifest["skipped"]) == (1, {"long_examples": 2})
    cut = make(rows, max_length=limit, too_long="truncate")
    assert [row["chosen_ids"] for row in rows_of(cut)] == [answer_ids("y"), [*b"yes"]]
    assert cut.manifest["skipped"] == {"examples_left_with_no_target": 1, "targets": 2}
    documents = make([{"messages": talk("q", "yes")}], max_length=limit, too_long="truncate")
    assert masked(documents) == [tuple(each[:limit] for each in expected(talk("q", "yes")))]


def test_prompts_of_verl_keep_typed_fields_and_grow(make, tmp_path):
    def table(name, numbers):
        rewards = [{"ground_truth": f"0{n}", "style": "rule"} for n in numbers]
        columns = {"prompt": [talk(f"q{n}") for n in numbers], "reward_model": rewards}
        columns["extra_info"] = [{"index": n or None} for n in numbers]
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / name)
        return tmp_path / name

    options = {"keep": "reward_model/ground_truth,extra_info", "overwrite": False, "append": True}
    make(table("a.parquet", [0, 1]), **options)
    data = make(table("b.parquet", [2]), **options)
    assert rows_of(data) == [
        {"prompt_ids": prompt_ids(talk(f"q{n}")), "reward_model/ground_truth": f"0{n}"}
        | {"extra_info/index": [n] if n else []}
        for n in range(3)
    ]
    assert data.origin(2) == {"file": str(tmp_path / "b.parquet"), "row": 1}
    about = data.manifest["tokenizer"]
    assert (about["task"], about["eos_id"], about["fields"]) == ("prompts", 258, ["prompt_ids"])
    with pytest.raises(tfshards.InputError, match="--task=prompts"):
        make([{"messages": talk("q", "a")}], **options)


def test_a_kept_field_of_several_types(make):
    rows = [{"prompt": "q", "answer": each} for each in (5, 6, "1/2")]
    with pytest.raises(tfshards.InputError, match=r"line 3: .*--dtype=answer:string"):
        make(rows, keep="answer")
    rows = [{"question": "q", "answer": row["answer"]} for row in rows]  # As GSM8K.
    data = make(rows, keep="answer", dtype="answer:string")
    assert [row["answer"] for row in rows_of(data)] == ["5", "6", "1/2"]


def test_a_prompts_examples_share_a_split_under_every_task(make):
    rows = [
        {"prompt": talk(f"q{n % 20}", "a", f"r{n}"), **TEXTS, "group": n % 20} for n in range(60)
    ]
    held = [
        {row["group"] for row in rows_of(make(rows, task=t, keep="group", holdout=0.4, split=s))}
        for t in ("preference", "rated", "prompts")
        for s in ("train", "validation")
    ]
    assert held == held[:2] * 3
    assert held[0] and held[1] and sorted([*held[0], *held[1]]) == list(range(20))


@pytest.mark.parametrize(
    "options",
    [
        {"each_turn": True},
        {"each_turn": True, "as_rows": True},
        {"as_rows": True},
        {"each_turn": True, "task": "prompts"},
        {"task": "preference"},
    ],
)
def test_a_split_keeps_the_examples_of_a_first_question_together(make, tmp_path, options):
    talks = (talk(f"q{n % 20}", f"a{n}", f"r{n}", "b") for n in range(40))
    rows = [{"messages": each, "rejected_response": "c"} for each in talks]
    data = make(rows, seed=1, **{"task": "sft"} | options)
    copy = tfshards.reshard(data, tmp_path / "copy", seed=2, workers=1)
    found = []
    for each in (data, copy):
        for part in each.split({"a": 1, "b": 1}).values():
            is_rows = "task" in each.manifest["tokenizer"]
            numbers = part.row_numbers() if is_rows else part.document_numbers()
            found.append({each.origin(n)["row"] % 20 for n in numbers})
    assert found == found[:2] * 2
    assert found[0] and found[1] and sorted([*found[0], *found[1]]) == list(range(20))
    assert set(data.origin(0)) == {"file", "row"}


def test_rows_of_conversations_do_not_become_documents_without_their_mask(make, tmp_path):
    data = make([{"messages": talk("q", "a")}], as_rows=True)
    with pytest.raises(tfshards.InputError, match="without --as_rows"):
        tfshards.reshard(data, tmp_path / "copy", token_key="input_ids")
    with pytest.raises(tfshards.InputError, match="without --as_rows"):
        tfshards.pack(data, tmp_path / "packs", seq_len=64)
