"""Passages from text, against BERT's own vocabulary."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import tfshards
from tfshards import memory

BERT = "google-bert/bert-base-uncased"
TEXT = "Ada  Lovelace met Émile in London's fog, and wrote to Babbage."
NAMES = {"Ada  Lovelace": 7, "Émile": None, "London": 0, "Babbage": 9}
MENTIONS = [(TEXT.index(name), TEXT.index(name) + len(name), n) for name, n in NAMES.items()]


def passages(length, mentions=MENTIONS):
    return list(memory.make_passages([(TEXT, mentions)], tokenizer=BERT, length=length))


@pytest.mark.parametrize("length", [5, 8, 32])
def test_every_mention_is_whole_in_one_passage(length, out):
    with open(hf_hub_download(BERT, "vocab.txt"), encoding="utf-8") as file:
        words = np.array(file.read().split("\n"))
    found, text = [], []
    for each in (made := passages(length, MENTIONS[::-1])):
        tokens = words[each["text_ids"]]
        first, *middle, last = tokens[each["text_mask"] == 1]
        assert (first, last) == ("[CLS]", "[SEP]")
        text += middle
        starts, ends = (np.flatnonzero(each[f"dense_span_{end}"]) for end in ("starts", "ends"))
        for start, end in zip(starts, ends, strict=True):
            entity = each["dense_mention_ids"][end] if each["dense_mention_mask"][end] else None
            found.append((" ".join(tokens[start : end + 1]).replace(" ##", ""), entity))
    assert found == [("ada lovelace", 7), ("emile", None), ("london", 0), ("babbage", 9)]
    assert "".join(text).replace("##", "") == "adalovelacemetemileinlondon'sfog,andwrotetobabbage."
    assert memory.check_passages(tfshards.write(made, out, workers=1)).endswith(
        "4 mentions, 3 linked."
    )


@pytest.mark.parametrize(
    ("mentions", "problem"),
    [
        ([(0, 13, 1), (5, 13, 2)], "shares a token"),
        ([(0, 99, 1)], "within the"),
        ([(0, 40, 1)], "would fit"),
    ],
)
def test_mentions_that_cannot_be_marked(mentions, problem):
    with pytest.raises(tfshards.InputError, match=f"Document 0: .*{problem}"):
        passages(8, mentions)


def test_wrong_marks_are_found_and_a_memory_refuses_them(out, tmp_path):
    (good,) = passages(32)
    at_ends = good | {"dense_mention_mask": good["dense_mention_mask"] * good["dense_span_ends"]}
    shifted = good | {"dense_mention_ids": np.roll(good["dense_mention_ids"], 1)}
    at_starts = good | {
        "dense_mention_mask": good["dense_mention_mask"] * good["dense_span_starts"]
    }
    data = tfshards.write([good, at_ends, shifted, at_starts], out, workers=1)
    problem = "In 1 passage, dense_mention_mask is set in a mention but not on its first token"
    with pytest.raises(
        tfshards.InputError, match=f"{problem}; the first is number 1.*ids is set out"
    ):
        memory.check_passages(data)
    with pytest.raises(tfshards.InputError, match=problem):
        memory.build_memory(data, lambda batch: batch["mention_mask"], tmp_path / "memory")
    with pytest.raises(tfshards.InputError, match="the first is number 2"):
        memory.build_memory(data.select(numbers=[0, 2]), dict, tmp_path / "memory")
    with pytest.raises(tfshards.OptionError, match="no offset"):
        memory.build_memory(data, lambda batch: batch["mention_mask"], tmp_path / "m", stride=2)


def test_a_mention_finds_its_row_although_an_earlier_one_has_no_marker(out, tmp_path):
    data, markers = (
        tfshards.write(passages(32), out, workers=1),
        {"max_length_with_entity_tokens": 48},
    )
    patterns = memory.build_memory(
        data, lambda b: b["mention_target_ids"], tmp_path / "m", **markers
    )
    sizes = {"max_mentions": 1, "max_mention_targets": 1, "max_retrieval_indices": 1}
    collate, entities = memory.make_collater_fn({**sizes, **markers, **patterns}), set()
    for seed in range(12):
        batch = collate({name: values[None] for name, values in data[0].items()}, seed)
        assert batch["retrieval_mention_mask"][0] == 1
        assert batch["retrieval_mention_values"][0] == batch["mention_target_ids"][0]
        entities.add(int(batch["mention_target_ids"][0]))
    assert entities == {0, 7, 9}


@pytest.mark.parametrize("mentions", [None, [(0, 1, 2**70)]])
def test_mentions_that_are_no_list_or_too_large(mentions):
    with pytest.raises(tfshards.InputError, match="mention"):
        list(memory.make_passages([(TEXT, mentions)], tokenizer=BERT, length=16))
