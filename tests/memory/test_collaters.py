"""Every key of the collaters, against plain loops. A random choice is checked, and then used."""

import collections
import random
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tfshards import memory

REAL = Path(__file__).parents[3] / "shared/data/eae_paper-00000-of-00001"
NAMES = [
    "text_ids",
    "text_mask",
    "dense_span_starts",
    "dense_span_ends",
    "dense_mention_mask",
    "dense_mention_ids",
]
LENGTH, VOCABULARY = 24, 100


def wrapped(number, bits):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def identifier(ids):
    return wrapped(sum(int(id) * 100003**power for power, id in enumerate(ids[::-1])), 64)


def hashed(start, text, bits=32):
    return wrapped((start + text) * (start + text + 1) + text, bits)


def random_passages(rng, count, density=0.3):
    """Returns a batch, and `{(passage, start): (end, entity)}`."""
    batch, mentions = {name: np.zeros((count, LENGTH), np.int64) for name in NAMES}, {}
    for row in range(count):
        size, start = rng.randint(5, LENGTH), 0
        batch["text_ids"][row, :size] = [rng.randrange(200, 30_000) for _ in range(size)]
        batch["text_mask"][row, :size] = 1
        while start < size:
            end = min(start + rng.randrange(3), size - 1)
            if rng.random() < density:
                entity = rng.choice([0, rng.randrange(1, 999)])
                mentions[row, start] = end, entity
                batch["dense_span_starts"][row, start] = batch["dense_span_ends"][row, end] = 1
                batch["dense_mention_mask"][row, start : end + 1] = entity > 0
                batch["dense_mention_ids"][row, start : end + 1] = entity
            start = end + 1
    return batch, mentions


def run(collate, batch, seed):
    """Runs it eagerly and in a graph, which must agree."""
    mapped = tf.data.Dataset.from_tensors(batch).map(lambda batch: collate(batch, seed))
    assert all(spec.shape.is_fully_defined() for spec in mapped.element_spec.values())
    results = [
        {name: np.asarray(values).tolist() for name, values in each.items()}
        for each in (collate(batch, seed), next(iter(mapped)))
    ]
    assert results[0] == results[1]
    return results[0]


def check_masking(raw, mentions, got, options):
    limit = options["max_mlm_targets"]
    for row, ids in enumerate(raw["text_ids"].tolist()):
        spans = [set(range(s, end + 1)) for (r, s), (end, _) in mentions.items() if r == row]
        inside, count = set().union(*spans), sum(got["mlm_target_weights"][row])
        others = set(np.flatnonzero(raw["text_mask"][row])) - inside
        positions, zeros = got["mlm_target_positions"][row][:count], [0] * (limit - count)
        masked = set(positions)
        assert len(masked) == count and masked <= inside | others
        assert got["mlm_target_positions"][row] == positions + zeros
        assert got["mlm_target_weights"][row] == [1] * count + zeros
        assert got["mlm_target_ids"][row] == [ids[p] for p in positions] + zeros
        assert got["mlm_target_is_mention"][row] == [p in inside for p in positions] + zeros
        assert got["dense_is_masked"][row] == [p in masked for p in range(LENGTH)]
        for p, (old, new) in enumerate(zip(ids, got["text_ids"][row], strict=True)):
            assert new == old or (p in masked and (new == 103 or 0 <= new < VOCABULARY))
        whole, touched = sum(s <= masked for s in spans), sum(bool(s & masked) for s in spans)
        wanted = int(len(spans) * options["mention_mask_rate"])
        if len(masked & inside) < limit:
            assert whole == touched == wanted
        assert touched - 1 <= whole <= touched <= wanted
        room = limit - len(masked & inside)
        assert len(masked & others) == min(int(len(others) * options["mask_rate"]), room)


def expected_mentions(raw, mentions, before, options, new_length):
    """`before` is the result without markers, from which the order of the slots is taken."""
    rows = len(raw["text_ids"])
    slots, targets = options["max_mentions"] * rows, options["max_mention_targets"] * rows
    count = min(slots, len(mentions))
    keys = list(
        zip(before["mention_batch_positions"], before["mention_start_positions"], strict=True)
    )[:count]
    linked = sorted((entity > 0 for _, entity in mentions.values()), reverse=True)
    assert len(set(keys)) == count and [mentions[key][1] > 0 for key in keys] == linked[:count]
    masked = before["dense_is_masked"]
    if not options["max_mlm_targets"]:
        assert not np.any(masked) and before["text_ids"] == raw["text_ids"].tolist()
    out = {name: values.tolist() for name, values in raw.items()}
    out |= {k: v for k, v in before.items() if "mlm" in k or k in ("text_ids", "dense_is_masked")}
    placed = {key: (*key, mentions[key][0]) for key in keys}
    if new_length:
        placed = add_markers(out, placed, new_length)
        in_memory = [s + 2 * sum(r == row and t < s for r, t in mentions) for row, s in keys]
        out["mention_memory_positions"] = in_memory + [0] * (slots - count)
    spots = [placed.get(key) for key in keys] + [None] * (slots - count)
    weights = [
        int(n < count and bool(spots[n]) and mentions[keys[n]][1] > 0) for n in range(targets)
    ]
    for axis, name in enumerate(["batch", "start", "end"]):
        out[f"mention_{name}_positions"] = column = [spot[axis] if spot else 0 for spot in spots]
        out[f"mention_target_{name}_positions"] = [column[n * w] for n, w in enumerate(weights)]
    is_masked = [masked[row][start] for row, start in keys + [(0, 0)] * (slots - count)]
    return out | {
        "mention_mask": [int(bool(spot)) for spot in spots],
        "mention_is_masked": is_masked,
        "mention_target_is_masked": is_masked[:targets],
        "mention_target_weights": weights,
        "mention_target_indices": [n * w for n, w in enumerate(weights)],
        "mention_target_ids": [w and mentions[keys[n]][1] for n, w in enumerate(weights)],
        "text_identifiers": [
            identifier(raw["text_ids"][n]) for n in out["mention_batch_positions"]
        ],
        "position_ids": [list(range(new_length or LENGTH))] * rows,
        "segment_ids": [[0] * (new_length or LENGTH)] * rows,
    }


def add_markers(out, placed, new_length):
    moved, new = {}, collections.defaultdict(list)
    for row in range(len(out["text_ids"])):
        tokens = [(p, out["text_ids"][row][p], out["text_mask"][row][p]) for p in range(LENGTH)]
        for n, (_, start, end) in enumerate(sorted(v for v in placed.values() if v[0] == row)):
            if (last := end + 2 * n + 2) < new_length:
                tokens.insert(start + 2 * n, (None, 1, 1))
                tokens.insert(last, (None, 2, 1))
                moved[row, start] = row, start + 2 * n, last
        tokens = (tokens + [(None, 0, 0)] * new_length)[:new_length]
        places, ids, mask = map(list, zip(*tokens, strict=True))
        new["text_ids"].append(ids)
        new["text_mask"].append(mask)
        if "mlm_target_weights" in out:
            targets = zip(
                out["mlm_target_positions"][row], out["mlm_target_weights"][row], strict=True
            )
            kept = [p if w and p in places else None for p, w in targets]
            new["mlm_target_positions"].append([0 if p is None else places.index(p) for p in kept])
            new["mlm_target_weights"].append([int(p is not None) for p in kept])
    out |= new
    return moved


@pytest.mark.parametrize("seed", range(16))
def test_mention_collater(seed):
    rng = random.Random(seed)
    raw, mentions = random_passages(rng, rng.choice([1, 5]), [0, 0.2, 0.6, 1][seed % 4])
    slots = rng.choice([1, 3, 30])
    options = {
        "max_mentions": slots,
        "max_mention_targets": rng.randint(0, slots),
        "max_mlm_targets": rng.choice([0, 3, 10, 40]),
        "mask_rate": rng.choice([0, 0.25, 1]),
        "mention_mask_rate": rng.choice([0, 0.5, 0.75, 1]),
        "vocab_size": VOCABULARY,
    }
    got = run(memory.mention_collater(**options), raw, [seed, 1])
    if options["max_mlm_targets"]:
        check_masking(raw, mentions, got, options)
    assert got == expected_mentions(raw, mentions, got, options, None)
    length = rng.choice([9, LENGTH, 60])
    marked = run(
        memory.mention_collater(**options, max_length_with_entity_tokens=length), raw, [seed, 1]
    )
    assert marked == expected_mentions(raw, mentions, got, options, length)


def test_the_random_choices_are_even_and_follow_the_seed():
    one, mentions = random_passages(random.Random(3), 1, 0.5)
    raw = {name: np.repeat(values, 2000, 0) for name, values in one.items()}
    rates = {"mask_rate": 0.5, "mention_mask_rate": 0.5, "vocab_size": VOCABULARY}
    collate = memory.mention_collater(
        max_mentions=1, max_mention_targets=1, max_mlm_targets=LENGTH, **rates
    )
    got = {name: values.numpy() for name, values in collate(raw, 0).items()}
    masked = got["dense_is_masked"] == 1
    shown, old = got["text_ids"][masked], raw["text_ids"][masked]
    shares = [np.mean(each) for each in (shown == 103, shown == old, shown < VOCABULARY)]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.015)
    starts = [start for _, start in mentions]
    assert masked[:, starts].mean(0) == pytest.approx(len(starts) // 2 / len(starts), abs=0.05)
    assert got["mention_batch_positions"].mean() == pytest.approx(1000, abs=50)
    texts = [collate(raw, seed)["text_ids"].numpy().tobytes() for seed in (0, 1, None, None)]
    assert texts[0] == got["text_ids"].tobytes() and len(set(texts)) == 4


@pytest.mark.parametrize("seed", range(8))
def test_retrieval_collater(seed):
    rng, bits, retrieve_masked = random.Random(seed), [32, 64][seed % 2], seed % 4 > 1
    raw, mentions = random_passages(rng, 4, 0.5 * (seed > 0))
    masking = {"max_mlm_targets": 9, "mention_mask_rate": 0.5, "vocab_size": VOCABULARY}
    batch = run(
        memory.mention_collater(max_mentions=5, max_mention_targets=4, **masking), raw, seed
    )
    stored = {2**20: 0} | {
        hashed(start, identifier(raw["text_ids"][row]), bits): entity + (rng.random() < 0.3)
        for (row, start), (_, entity) in mentions.items()
        if rng.random() < 0.8
    }
    values = [[number + 1.0] for number in range(len(stored))]
    table = memory.MemoryTable(values, np.array(list(stored), f"int{bits}"), list(stored.values()))
    count = rng.choice([2, 7, 16])
    collate = memory.retrieval_collater(
        table, max_retrieval_indices=count, retrieve_masked=retrieve_masked
    )
    got = run(collate, {name: np.array(each) for name, each in batch.items()}, seed)
    wanted = [
        w * (1 + (retrieve_masked or not masked))
        for w, masked in zip(
            batch["mention_target_weights"], batch["mention_target_is_masked"], strict=True
        )
    ]
    ranks, indices = sorted(wanted, reverse=True)[:count], got["mention_retrieval_indices"]
    assert len(set(indices[: np.count_nonzero(ranks)])) == np.count_nonzero(ranks)
    expected = collections.defaultdict(list)
    for rank, slot in zip(ranks, indices, strict=True):
        assert wanted[slot] == rank if rank else slot == 0
        key = hashed(batch["mention_start_positions"][slot], batch["text_identifiers"][slot], bits)
        is_set = rank == 2 and key in stored
        for name in ("batch", "start", "end"):
            expected[f"retrieval_mention_{name}_positions"].append(
                batch[f"mention_{name}_positions"][slot]
            )
        expected["retrieval_mention_values"].append(
            values[list(stored).index(key) if key in stored else 0]
        )
        expected["retrieval_mention_mask"].append(is_set)
        expected["retrieval_mention_scores"].append(1)
        expected["entity_does_not_match"].append(
            is_set and stored[key] != batch["mention_target_ids"][slot]
        )
    assert got == {**batch, **expected, "mention_retrieval_indices": indices}


def test_hashes_and_a_batch_that_has_them_already():
    raw, _ = random_passages(random.Random(0), 3, 1)
    texts = list(map(identifier, raw["text_ids"]))
    assert (
        memory.text_hash(raw["text_ids"][0]) == texts[0] == np.polyval(raw["text_ids"][0], 100003)
    )
    assert memory.mention_hash([4, 5, 6], texts).numpy().tolist() == list(
        map(hashed, [4, 5, 6], texts)
    )
    collate = memory.mention_collater(
        max_mentions=1, max_mention_targets=1, max_mlm_targets=5, mask_rate=1, vocab_size=9
    )
    got = run(collate, {**raw, "text_identifiers": np.int64([[7], [8], [9]])}, 0)
    assert got["text_ids"] == raw["text_ids"].tolist() and "mlm_target_ids" not in got
    assert got["text_identifiers"] == [7 + row for row in got["mention_batch_positions"]]


def test_a_batch_of_unknown_size():
    raw, _ = random_passages(random.Random(0), 3)
    options = {
        "max_mentions": 2,
        "max_mention_targets": 1,
        "max_mlm_targets": 3,
        "vocab_size": 9,
        "max_length_with_entity_tokens": 30,
    }
    batches = tf.data.Dataset.from_tensor_slices(raw).batch(2)
    assert [len(b["mention_mask"]) for b in batches.map(memory.mention_collater(**options))] == [
        4,
        2,
    ]
    static = batches.map(memory.mention_collater(**options, per_device_batch_size=2))
    assert all(spec.shape.is_fully_defined() for spec in static.element_spec.values())


def test_a_short_last_batch_has_its_retrievals_padded():
    raw, _ = random_passages(random.Random(1), 3, 1)
    raw["dense_mention_mask"][:] = 1
    keys = [
        hashed(int(start), identifier(raw["text_ids"][row]))
        for row, start in np.argwhere(raw["dense_span_starts"])
    ]
    table = memory.MemoryTable(np.ones(len(keys)), keys)
    batches = tf.data.Dataset.from_tensor_slices(raw).batch(2)
    batches = batches.map(memory.mention_collater(max_mentions=2, max_mention_targets=2))
    batches = batches.map(memory.retrieval_collater(table, max_retrieval_indices=4))
    masks = [batch["retrieval_mention_mask"].numpy().tolist() for batch in batches]
    assert masks == [[1, 1, 1, 1], [1, 1, 0, 0]]


def test_mistakes():
    raw, _ = random_passages(random.Random(0), 3, 1)
    collate = memory.mention_collater(
        max_mentions=2, max_mention_targets=1, per_device_batch_size=3
    )
    retrieve = memory.retrieval_collater(memory.MemoryTable([1], [1]), max_retrieval_indices=4)
    for call, message in [
        (lambda: collate({"text_ids": raw["text_ids"]}), 'no "text_mask"'),
        (lambda: collate({k: v[:2] for k, v in raw.items()}), "collate_size=3"),
        (lambda: collate({k: v[0] for k, v in raw.items()}), r"\[batch, length\]"),
        (lambda: collate(raw, [1, 2, 3]), "an integer or a pair"),
        (lambda: retrieve(raw), "Run mention_collater"),
        (lambda: retrieve(collate(raw)), "only 3 targets"),
        (lambda: memory.mention_collater(max_mentions=1, max_mention_targets=2), "from 0 to 1"),
        (lambda: memory.make_collater_fn({}), "has no max_mentions"),
    ]:
        with pytest.raises(tfshards.OptionError, match=message):
            call()
    assert run(collate, raw, 2**64 - 1) == run(collate, raw, -1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not pair up"):
        collate({**raw, "dense_span_ends": 0 * raw["dense_span_ends"]})


def own_row(batch):
    """An encoder whose rows say which mention they are."""
    return np.stack([batch["text_identifiers"], batch["mention_start_positions"]], 1)


@pytest.fixture
def passages(request, tmp_path):
    if request.param == "generated":
        raw, _ = random_passages(random.Random(0), 50)
        return tfshards.write(
            ({k: v[n] for k, v in raw.items()} for n in range(50)), tmp_path / "p"
        )
    if not REAL.exists():
        pytest.skip("needs the Mention Memory test file")
    return tfshards.adopt(REAL, tmp_path / "p")


@pytest.mark.parametrize(
    ("passages", "bits", "marked_length", "hosts"),
    [("generated", 32, None, 2), ("generated", 64, 256, 1), ("real", 32, 256, 1)],
    indirect=["passages"],
)
@pytest.mark.slow
def test_every_linked_mention_finds_its_own_row(bits, marked_length, hosts, passages, out):
    markers = {"max_length_with_entity_tokens": marked_length}
    for n in range(hosts):
        options = {"num_shards": 4, "stride": hosts, "offset": n, "shard_size_divisible": 8}
        patterns = memory.build_memory(passages, own_row, out, hash_bits=bits, **markers, **options)
    config = {
        "model_config": {"encoder_config": {"vocab_size": 30_522}},
        **{"max_mlm_targets": 16, "mask_rate": 0.1, "mention_mask_rate": 0.2},
        **{"max_mentions": 64, "max_mention_targets": 32, "per_device_batch_size": 4},
        **{"max_retrieval_indices": 128, "retrieve_masked": True, **markers, **patterns},
    }
    collate, hits = memory.make_collater_fn(config), []
    for batch in tfshards.eval_batches(
        passages, global_batch_size=4, collate=collate
    ).as_numpy_iterator():
        is_set = batch["retrieval_mention_mask"] == 1
        rows = batch["retrieval_mention_values"][is_set]
        assert rows.tolist() == own_row(batch)[batch["mention_retrieval_indices"]][is_set].tolist()
        assert not batch["entity_does_not_match"].any() and "guid" not in batch
        hits += map(tuple, rows)
    linked = sum(row["dense_span_starts"] @ row["dense_mention_mask"] for row in passages)
    assert len(hits) == len(set(hits)) == linked > 0
    if hosts == 1:
        return

    def steps(**options):
        batches = tfshards.train_batches(
            passages, global_batch_size=8, seed=1, collate=collate, collate_size=4, **options
        )
        return list(batches.take(3).as_numpy_iterator())

    whole, resumed = steps()[2], steps(start_step=2, stride=2, offset=1)[0]
    assert all(values.tolist() == whole[name][1:].tolist() for name, values in resumed.items())
