"""Packing, checked in the records as TensorFlow's own parser reads them."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfshards
from tests.support import chat
from tests.support.chat import expected, masked, talk
from tfshards._stages.packing import fitting

TALKS = chat.conversations(150)


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    return chat.chat_dataset(tmp_path_factory.mktemp("talks"), TALKS, shard_tokens=5000)


@pytest.fixture(scope="module")
def plain(talks, tmp_path_factory):
    texts, tokenizer = ("x" * (n % 90 + 1) for n in range(150)), f"{talks.path}/../tokenizer"
    return tfshards.tokenize(texts, tmp_path_factory.mktemp("plain") / "a", tokenizer=tokenizer)


def packs_of(data):
    """Each pack's documents, as ids and mask."""
    for record in tf.data.TFRecordDataset(data.files).as_numpy_iterator():
        features = tf.train.Example.FromString(record).features.feature
        ids, starts, targets, padding = (
            list(features[name].int64_list.value)
            for name in ("text", "document_starts", "target_spans", "padding_spans")
        )
        assert len(ids) == data.manifest["record_tokens"]
        assert starts[0] == 0
        assert not padding or padding[1:] == [len(ids)]
        spans = list(zip(targets[::2], targets[1::2], strict=True))
        mask = [any(a <= n < b for a, b in spans) for n in range(len(ids))]
        ends = [*starts[1:], padding[0] if padding else len(ids)]
        yield [(ids[a:b], mask[a:b]) for a, b in zip(starts, ends, strict=True)]


def predictions(documents):
    """Each target, with the token before it."""
    pairs = ((ids[n - 1], ids[n]) for ids, mask in documents for n in range(1, len(ids)) if mask[n])
    return collections.Counter(pairs)


@pytest.mark.usefixtures("small_tasks")
def test_whole_documents_in_full_and_mixed_packs(talks, plain, out, tmp_path):
    data = tfshards.pack([talks, plain], out, seq_len=300, shard_tokens=4000, workers=2)
    packs = list(packs_of(data))
    documents = [each for pack in packs for each in pack]
    assert documents == masked(data)
    assert sorted(documents) == sorted(
        (ids, [False, *mask[1:]]) for ids, mask in masked(talks) + masked(plain)
    )
    assert len(packs) == -(-(talks.num_tokens + plain.num_tokens) // 300)
    assert data.manifest["num_padding"] == data.num_tokens - talks.num_tokens - plain.num_tokens
    assert np.mean([len({ids[0] for ids, _ in pack}) == 2 for pack in packs]) > 0.6
    longest = [len(pack[0][0]) for pack in packs]
    assert 0.3 < np.mean(np.diff(longest) > 0) < 0.7
    for number, document in enumerate(documents[:40]):
        if "id" in (origin := data.origin(number)):
            assert document == expected(TALKS[origin["id"]])
    other = tfshards.pack([talks, plain], tmp_path / "other", seq_len=300, seed=1, workers=1)
    assert masked(other) != documents


def test_the_bytes_do_not_depend_on_the_tasks_or_the_runner(talks, tmp_path, request):
    def shards(name, **options):
        return tfshards.pack(talks, tmp_path / name, seq_len=256, **options).manifest["shards"]

    whole = shards("whole", workers=1)
    assert shards("beam", runner="beam", workers=1) == whole
    request.getfixturevalue("small_tasks")
    assert shards("small", workers=2) == whole


@pytest.mark.parametrize("seq_len", [4, 31])
def test_splitting_loses_no_token_and_no_target(seq_len, talks, plain, out):
    data = tfshards.pack([talks, plain], out, seq_len=seq_len, too_long="split", workers=1)
    pieces, whole = (
        [each for pack in packs_of(data) for each in pack],
        masked(talks) + masked(plain),
    )
    assert predictions(pieces) == predictions(whole)
    assert predictions((ids, ids) for ids, _ in pieces) == predictions((i, i) for i, _ in whole)
    assert data.manifest["skipped"] == {}
    assert data.manifest["noted"] == {"split_documents": sum(len(i) > seq_len for i, _ in whole)}


def test_what_is_too_long(tmp_path, out):
    talks = [talk("a", "b"), talk("a", "b" * 30), talk("a" * 30, "b")]
    data, (short, cut, useless) = chat.chat_dataset(tmp_path, talks), map(expected, talks)
    problem = r"2 documents of 3 will not fit into 30 tokens, .* has 52\. .*chat\.jsonl:2\."
    with pytest.raises(tfshards.InputError, match=problem):
        tfshards.pack(data, out, seq_len=30)
    packed = tfshards.pack(data, out, seq_len=30, too_long="truncate")
    assert sorted(masked(packed)) == sorted([short, (cut[0][:30], cut[1][:30])])
    lost = {"tokens": 22 + 52, "targets": sum(cut[1][30:]) + sum(useless[1])}
    assert packed.manifest["skipped"] == {"documents_left_with_no_target": 1, **lost}
    packed = tfshards.pack(data, out, seq_len=30, too_long="skip", overwrite=True)
    assert masked(packed) == [short]
    assert packed.manifest["skipped"] == {"long_documents": 2, "tokens": 104, "targets": 35}
    assert not len(tfshards.pack(data, out, seq_len=5, too_long="skip", overwrite=True))


def test_packs_grow_and_are_copied_traced_and_packed_again(talks, plain, out, tmp_path):
    first = masked(tfshards.pack(talks, out, seq_len=256))
    with pytest.raises(tfshards.InputError, match="its seq_len is 256"):
        tfshards.pack([talks, plain], out, seq_len=300, append=True)
    data = tfshards.pack([talks, plain], out, seq_len=256, append=True)
    assert (documents := masked(data))[:150] == first
    copy = tfshards.reshard(data, tmp_path / "copy", shard_tokens=1000)
    assert list(packs_of(copy)) == list(packs_of(data))
    assert sorted(masked(tfshards.pack(data, tmp_path / "again", seq_len=999))) == sorted(documents)
    for inputs, options in [(data, {"seed": 0}), (data, {"record_tokens": 9}), ([data, plain], {})]:
        with pytest.raises(tfshards.OptionError, match="use `tfshards pack`"):
            tfshards.reshard(inputs, tmp_path / "no", **options)
    for row in tfshards.trace(tfshards.Plan(data, global_batch_size=60, seed=0), 0):
        for each in row["documents"]:
            assert (each["start"], each["stop"]) == data.document_range(each["number"])
            assert each["origin"] == data.origin(each["number"])


def test_only_documents_can_be_packed(tmp_path, out):
    rows = tfshards.write([{"a": 1}], tmp_path / "rows", workers=1)
    for inputs, problem in [(rows, "holds rows"), (rows.files, "is a file")]:
        with pytest.raises(tfshards.InputError, match=problem):
            tfshards.pack(inputs, out, seq_len=8)


@settings(max_examples=60)
@given(st.dictionaries(st.integers(1, 40), st.integers(1, 300)), st.sampled_from([7, 10**5]))
def test_every_length_gets_as_many_slots_as_it_has_documents(counts, most_items):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_MOST_ITEMS", most_items)
        patterns = fitting.fit(counts, 40, 0)
    assert all(sum(pattern) <= 40 for pattern in patterns)
    slots = (size for pattern, copies in patterns.items() for size in pattern * copies)
    assert collections.Counter(slots) == counts


@pytest.mark.parametrize("count", [5000, 500_000])
def test_packs_are_full_and_no_runs_of_one_length(count):
    rng = np.random.default_rng(0)
    for lengths in (rng.lognormal(6, 0.7, count), rng.uniform(256, 768, count)):
        lengths = lengths.astype(int).clip(2, 2048)
        patterns = fitting.fit(collections.Counter(lengths.tolist()), 2048, 0)
        assert lengths.sum() > 0.995 * 2048 * (packs := sum(patterns.values()))
        assert sum(n for each, n in patterns.items() if len(set(each)) < len(each)) < 0.1 * packs


def test_packs_follow_a_dataset_that_grows(tmp_path, out):
    tfshards.pack(data := chat.chat_dataset(tmp_path, TALKS[:20]), out, seq_len=256, workers=1)
    more = chat.write_lines(tmp_path / "more.jsonl", ({"messages": each} for each in TALKS[20:30]))
    tfshards.tokenize_chat(
        more, data, tokenizer=tmp_path / "tokenizer", keep="id", append=True, workers=1
    )
    for _ in range(2):
        packs = tfshards.pack(data, out, seq_len=256, append=True, workers=1)
        assert sorted(masked(packs)) == sorted(map(expected, TALKS[:30]))
    assert packs.origin(29)["file"].endswith("more.jsonl")
