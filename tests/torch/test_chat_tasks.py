"""Pairs, rated answers and prompts against TRL's own preparation of the same rows."""

import importlib.metadata
import types

import datasets
import pytest
import transformers
import trl

import tfshards
from tests.support.chat import byte_tokenizer, talk, write_lines

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOL = {"name": "weather", "description": "Looks outside.", "parameters": PARAMETERS}
ASKED = [talk("Is it so?"), [{"role": "system", "content": "Be kind."}, *talk("Hi", "Oh.", "Été?")]]
ANSWERS = [("It is so.", "It is not."), ("Oui, 中文", "Non")]


def said(text):
    return [{"role": "assistant", "content": text}]


APART = [
    {"prompt": asked, "chosen": said(good), "rejected": said(bad)}
    for asked, (good, bad) in zip(ASKED, ANSWERS, strict=True)
]
INSIDE = [{key: row["prompt"] + row[key] for key in ("chosen", "rejected")} for row in APART]
WITH_TOOLS = [row | {"tools": [{"type": "function", "function": TOOL}]} for row in APART]
RATED = [
    {"prompt": row["prompt"], "completion": row[key], "label": key == "chosen"}
    for row in APART
    for key in ("chosen", "rejected")
]
# In the second, a token spans the end of the prompt.
TEXTS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green.<|im_end|>"},
    {"prompt": "The sky is bl", "chosen": "ue.", "rejected": "ack."},
]
TRANSCRIPTS = [
    {
        "chosen": f"\n\nHuman: Hi\n\nAssistant: {good}",
        "rejected": f"\n\nHuman: Hi\n\nAssistant: {bad}",
    }
    for good, bad in ANSWERS
]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TOKENIZER)


def by_trl(rows, tokenizer):
    trainer = trl.KTOTrainer if "label" in rows[0] else trl.DPOTrainer
    own = types.SimpleNamespace(_tokenizer=tokenizer, calculate_KL=False)
    args = types.SimpleNamespace(dataset_num_proc=None, max_length=None)
    prepared = trainer._prepare_dataset(own, datasets.Dataset.from_list(rows), tokenizer, args, "")
    return [{k: v for k, v in row.items() if k.endswith(("_ids", "label"))} for row in prepared]


def by_us(rows, folder, **options):
    options = {"tokenizer": TOKENIZER, "workers": 1, "overwrite": True} | options
    data = tfshards.tokenize_chat(write_lines(folder / "a.jsonl", rows), folder / "out", **options)
    return [{key: value.tolist() for key, value in data[n].items()} for n in range(len(data))]


@pytest.mark.parametrize(
    ("name", "rows"),
    [("qwen3", WITH_TOOLS), ("llama3", INSIDE), ("gemma3", RATED), ("deepseekv3", APART)],
)
def test_the_templates_of_the_main_families(name, rows, tmp_path):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    folder = byte_tokenizer(tmp_path / "bytes", template, bos_token="<|im_start|>")
    wanted = by_trl(rows, transformers.AutoTokenizer.from_pretrained(folder))
    assert by_us(rows, tmp_path, tokenizer=folder) == wanted


def test_a_real_tokenizer_with_its_own_template(tokenizer, tmp_path):
    assert by_us(APART, tmp_path) == by_trl(APART, tokenizer)


def test_plain_text(tokenizer, tmp_path):
    wanted = by_trl(TEXTS, tokenizer) + by_trl(TRANSCRIPTS, tokenizer)
    assert by_us(TEXTS + TRANSCRIPTS, tmp_path, chat_template="none") == wanted


def test_prompts(tokenizer, tmp_path):
    template = TEMPLATES / "qwen3.jinja"
    variables = {"enable_thinking": False}
    rows = [{"prompt": asked, "chat_template_kwargs": variables} for asked in ASKED]
    source = template.read_text()
    texts = [trl.apply_chat_template(r, tokenizer, chat_template=source)["prompt"] for r in rows]
    wanted = [{"prompt_ids": ids} for ids in tokenizer(texts)["input_ids"]]
    assert by_us(rows, tmp_path, chat_template=template) == wanted
