"""Chat data against `transformers`, under the real templates that come with TRL."""

import datetime
import importlib.metadata
import json
import re

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

import tfshards
from tests.support import chat
from tests.support.chat import masked, talk, targets_of, write_lines

TEMPLATES = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
TWINS = {
    path.name.removesuffix("_training.jinja"): path
    for path in sorted(TEMPLATES.glob("*_training.jinja"))
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOL = {"name": "weather", "description": "Looks <outside>.", "parameters": PARAMETERS}
CALL = {
    "id": "abc123def",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Tromsø"}},
}
THINKING = talk("Q1", "A1", "Q2", "A2")
THINKING[1]["reasoning_content"], THINKING[3]["reasoning_content"] = "R1", "R2"
ROWS = {
    "plain": {"messages": talk("What is 2+2?", "It is 4.", "And 3+3?", "It is 6.")},
    "repeating": {"messages": talk("yes", "yes", "yes", "yes", "yes yes", " yes\n")},
    "greeting": {"messages": talk("", "Hello.", "Q", "A")[1:]},
    "thinking": {"messages": THINKING},
    "calling": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            *talk("Weather?"),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "weather", "tool_call_id": "abc123def", "content": "snow"},
            *talk("", "Snow.", "Thanks.", "Welcome.")[1:],
        ],
    },
}
# The templates whose targets are not their twins', and why.
OTHER_TARGETS = {
    "qwen3_8": "The twin leaves out a newline that follows the generation prompt.",
    **dict.fromkeys(["glm4_7", "glm5", "glm5_1"], "The twin takes in the prompt's </think>."),
    "laguna": "The twin leaves out a turn's reasoning.",
    "laguna_v2": "The twin leaves out a turn's reasoning.",
    "diffusion_gemma": "After a tool's answer, the generation prompt lacks the turn's header.",
}
TAG = re.compile(r"\{%(-?) *(end)?generation *(-?)%\}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat.byte_tokenizer(tmp_path_factory.mktemp("bytes"), bos_token="<|im_start|>")


def oracle(tokenizer, row, template):
    """Returns the ids and the mask of `transformers`, or None if the template refuses the row."""
    try:
        found = tokenizer.apply_chat_template(
            row["messages"],
            tools=row.get("tools"),
            chat_template=template,
            return_assistant_tokens_mask=bool(TAG.search(template)),
        )
    except Exception:
        return None
    return found["input_ids"], [*map(bool, found.get("assistant_masks", ()))]


def ours(tmp_path, tokenizer, template, rows, **options):
    (tmp_path / "template.jinja").write_text(template)
    return tfshards.tokenize_chat(
        write_lines(tmp_path / "rows.jsonl", rows),
        tmp_path / "out",
        tokenizer=tokenizer,
        chat_template=tmp_path / "template.jinja",
        date=datetime.date.today().isoformat(),
        workers=1,
        overwrite=True,
        **options,
    )


def test_every_template_with_a_tagged_twin(folder, tmp_path):
    tokenizer, matched = transformers.AutoTokenizer.from_pretrained(folder), {n: [] for n in ROWS}
    for name, twin in TWINS.items():
        # A few have tags of their own, which would be followed. Here they are to be done without.
        template = TAG.sub(r"{#\1 \3#}", (TEMPLATES / f"{name}.jinja").read_text())
        rows = [{"id": kind, **row} for kind, row in ROWS.items()]
        try:
            data = ours(tmp_path, folder, template, rows, keep="id", bad_rows="skip")
        except tfshards.InputError:
            assert re.match("idefics|llava|smolvlm$", name)  # They take only lists of parts.
            continue
        for number, (ids, mask) in enumerate(masked(data)):
            row = ROWS[kind := data.origin(number)["id"]]
            if plain := oracle(tokenizer, row, template):
                stop = b"<|user|>" if name.startswith("glm") else b""
                assert ids == [*plain[0], *stop], (name, kind)
            if (tagged := oracle(tokenizer, row, twin.read_text())) and tagged[0] == ids:
                assert mask == tagged[1] or name in OTHER_TARGETS, (name, kind)
                matched[kind] += [name] * (mask == tagged[1])
    counts = {kind: len(names) for kind, names in matched.items()}
    least = {"plain": 72, "repeating": 72, "greeting": 64, "thinking": 26, "calling": 40}
    assert all(counts[kind] >= least[kind] for kind in ROWS), counts


def test_a_tag_is_followed(folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    kinds = ("plain", "repeating", "thinking")
    for name in ("laguna", "qwen3_training", "gptoss_training", "phi3_training"):
        template, rows = (TEMPLATES / f"{name}.jinja").read_text(), [ROWS[n] for n in kinds]
        rows = rows[:2] if name == "phi3_training" else rows  # It would drop the reasoning.
        wanted = [oracle(tokenizer, row, template) for row in rows]
        assert masked(ours(tmp_path, folder, template, rows)) == wanted


ARGUMENTS = '{"city": "Tromsø"}'
FAMILIES = {
    "qwen3": [
        f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call><|im_end|>\n',
        "Snow.<|im_end|>\n",
        "<think>\n\n</think>\n\nWelcome.<|im_end|>\n",
    ],
    "llama3_1": [
        f'{{"name": "weather", "parameters": {ARGUMENTS}}}<|eot_id|>',
        "Snow.<|eot_id|>",
        "Welcome.<|eot_id|>",
    ],
    "gptoss": [
        f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
        "<|channel|>final<|message|>Snow.<|end|>",
        "<|channel|>final<|message|>Welcome.<|return|>",
    ],
    "mistral_large_4": [f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}</s>", "Snow.</s>", "Welcome.</s>"],
    "mistral": [" It is 4.</s>", " It is 6.</s>"],
    "gemma3": ["It is 4.<end_of_turn>\n", "It is 6.<end_of_turn>\n"],
    "phi3": ["It is 4.<|end|>\n", "It is 6.<|end|>\n</s>"],
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_targets_of_the_main_families(name, folder, tmp_path):
    row = ROWS["calling" if len(FAMILIES[name]) == 3 else "plain"]
    as_openai = json.loads(
        json.dumps(row, ensure_ascii=False).replace(ARGUMENTS, json.dumps(ARGUMENTS))
    )
    data = ours(tmp_path, folder, (TEMPLATES / f"{name}.jinja").read_text(), [row, as_openai])
    assert targets_of(data, 0) == targets_of(data, 1) == FAMILIES[name]


@pytest.mark.parametrize("name", ["gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_tokenizers_that_merge_across_an_edge_or_change_the_text(name, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tagged = chat.TAGGED.replace("<|im_end|>\n", " END")
    rows = [{"messages": each} for each in chat.conversations(60)]
    rows.append({"messages": talk("Ｗide cafe\u0301  ﬁ", "\nİ ﬂy  away", "hel", "lo")})
    found = masked(ours(tmp_path, name, chat.CHATML.replace("<|im_end|>\n", " END"), rows))
    for row, (ids, mask) in zip(rows, found, strict=True):
        text, spans = "", []
        for each in row["messages"]:
            start = len(text := f"{text}<|im_start|>{each['role']}\n")
            text += f"{each['content']} END"
            spans += [(start, len(text))] * (each["role"] == "assistant")
        assert ids == oracle(tokenizer, row, tagged)[0]
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        for is_target, (a, b) in zip(mask, offsets["offset_mapping"], strict=True):
            # Whitespace that a tokenizer drops or adds has no place of its own.
            assert is_target == any(a < d and c < b for c, d in spans) or not text[a:b].strip()


def test_a_packed_batchs_loss_is_that_of_its_conversations_one_by_one(tmp_path):
    data = chat.chat_dataset(tmp_path, chat.conversations(14))
    packed = tfshards.pack(data, tmp_path / "packed", seq_len=400, workers=1)
    assert packed.manifest["num_padding"]
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=259, num_hidden_layers=2, use_cache=False, initializer_range=0.5, **sizes
    )
    model, losses = transformers.LlamaForCausalLM(config).eval(), []
    for ids, mask in masked(data):
        labels = torch.tensor(np.where([mask], [ids], -100))
        losses.append((model(torch.tensor([ids]), labels=labels).loss.item(), sum(mask)))
    wanted = np.average([loss for loss, _ in losses], weights=[count for _, count in losses])
    options = {"global_batch_size": len(packed), "seed": 0, "segments": True}
    batch = next(iter(tfshards.torch.train_batches(packed, **options)))
    inputs = tfshards.torch.for_transformers(batch)
    assert model(**inputs).loss.item() == pytest.approx(wanted, abs=1e-4)
    # The same from `targets` and `weights`, and not if attention crosses documents.
    logits = model(inputs["input_ids"], position_ids=inputs["position_ids"]).logits.transpose(1, 2)
    each = torch.nn.functional.cross_entropy(logits, batch["targets"].long(), reduction="none")
    found = (each * batch["weights"]).sum() / batch["weights"].sum()
    assert found.item() == pytest.approx(wanted, abs=1e-4)
    assert abs(model(inputs["input_ids"], labels=inputs["labels"]).loss.item() - wanted) > 1e-3


@pytest.mark.parametrize("as_rows", [False, True])
def test_trl_trains_on_the_targets_of_a_parquet_export(as_rows, tmp_path):
    talks = chat.conversations(6)
    data = chat.chat_dataset(tmp_path, talks, as_rows=as_rows)
    files = list(map(str, tfshards.export(data, tmp_path / "parquet", to="parquet")))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=259, num_hidden_layers=1, **sizes)
    trainer = trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        args=trl.SFTConfig(tmp_path / "run", use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_parquet(files, cache_dir=tmp_path / "cache"),
        processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer"),
    )
    (batch,) = trainer.get_train_dataloader()
    found = [np.trim_zeros(row + 100, "b") - 100 for row in batch["labels"].numpy()]
    wanted = [np.where(mask, ids, -100) for ids, mask in map(chat.expected, talks)]
    assert sorted(map(list, found)) == sorted(map(list, wanted))


@pytest.mark.parametrize("model_type", [None, "llama", "mistral", "mixtral", "phi3", "llava"])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_tokenizer_that_transformers_sets_up_in_its_own_way(legacy, model_type, tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "unk_token": "</s>"}
    folder = chat.byte_tokenizer(tmp_path / "llama", bos_token="<|im_start|>", **settings)
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    description = json.loads((folder / "tokenizer.json").read_text())
    description["model"]["vocab"]["▁"] = 259
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, space]
    description["normalizer"] = {"type": "Sequence", "normalizers": steps}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    tokenizer, row = transformers.AutoTokenizer.from_pretrained(folder), ROWS["plain"]
    found = ours(tmp_path, folder, (TEMPLATES / "mistral.jinja").read_text(), [row])
    assert masked(found) == [oracle(tokenizer, row, TWINS["mistral"].read_text())]
