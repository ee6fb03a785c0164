"""`Plan.exposures`, against a loop over `Plan.examples`."""

import bisect
import collections
import itertools
import random

import pytest

import tfshards
from tests.support.chat import byte_tokenizer
from tests.support.crawl import crawl, numbers, pages
from tfshards import OptionError, Plan

STEPS = 70


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exposures")
    crawl(folder, pages(40))
    data = crawl(folder, pages(20, 40), part="b", append=True)
    packs = tfshards.pack(data, folder / "packs", seq_len=16, too_long="split", workers=1)
    for count in (90, 40):
        rows = ({"n": n} for n in range(count))
        rows = tfshards.write(rows, folder / "rows", append=True, workers=1)
    return {"tokens": data, "packs": packs, "rows": rows}


def by_looping(plan, data, excluded_from):
    """Returns the steps that train on each of a dataset's documents or rows."""
    steps, streams = collections.defaultdict(set), {}
    if data.manifest["kind"] == "tokens":
        lengths = [b - a for a, b in map(data.document_range, range(data.num_documents))]
        for name in plan.datasets:
            opened = tfshards.open(name)
            own = range(len(lengths)) if isinstance(opened, tfshards.Dataset) else numbers(opened)
            streams[name] = own, [0, *itertools.accumulate(lengths[number] for number in own)]
    for step in range(STEPS):
        for name, start, stop in plan.examples(step):
            held = [start]
            if "num_padding" in data.manifest:
                held = range(data.document_at(start), data.document_at(stop - 1) + 1)
            elif streams:
                own, starts = streams[name]
                held = own[bisect.bisect(starts, start) - 1 : bisect.bisect_left(starts, stop)]
            for number in held:
                if step < excluded_from.get(number, STEPS):
                    steps[number].add(step)
    return steps


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["tokens", "rows"])
def test_exposures_are_the_steps_whose_examples_hold_a_document(kind, seed, made):
    rng, data = random.Random(seed), made[kind]
    count = len(data) if kind == "rows" else data.num_documents
    first, lengths = tfshards.open(data.path, version=1), [None] if kind == "rows" else [2, 4, 8]

    def some(size):
        return data.select(numbers=rng.sample(range(count), size))

    plan = Plan(
        rng.choice([first, some(30), {first: 1, some(20): 2}]),
        global_batch_size=rng.randint(1, 6),
        lanes=rng.randint(1, 5),
        seq_len=lengths[-1],
        shuffle=["fine", "coarse", "full"][seed % 3],
        seed=seed,
    )
    plan = plan.change(rng.randrange(1, 30), source={data: 3, some(25): 1}).skip(33, 5)
    plan = plan.change(rng.randrange(50), global_batch_size=7, seq_len=rng.choice(lengths))
    excluded_from = {}
    for step in (55, 20):
        plan = plan.exclude(step, excluded := some(9))
        excluded_from |= dict.fromkeys(numbers(excluded), step)
    steps, asked = by_looping(plan, data, excluded_from), some(45)
    for stop in (0, 40, STEPS):
        found = plan.exposures(asked, stop)
        assert found == {n: sorted(s for s in steps[n] if s < stop) for n in numbers(asked)}
        for number, step in found.next_steps.items():
            expected = min((each for each in steps[number] if each >= stop), default=None)
            assert step == expected or (expected is None and step >= STEPS)
            assert step is None or step < excluded_from.get(number, step + 1)


def test_a_selection_of_what_the_packs_were_made_from(made):
    data, packs = made["tokens"], made["packs"]
    plan = Plan(packs, global_batch_size=2, seed=0).exclude(30, data.select("number < 9"))
    sources = [packs.origin(number)["url"] for number in range(packs.num_documents)]
    excluded = {n: 30 for n, url in enumerate(sources) if url in ("u0", "u1", "u2")}
    expected = collections.defaultdict(set)
    for number, steps in by_looping(plan, packs, excluded).items():
        expected[place_of(packs.origin(number))] |= steps
    assert packs.num_documents > data.num_documents
    assert plan.exposures(data.select("number % 2 = 0"), STEPS) == {
        number: sorted(expected[place_of(data.origin(number))]) for number in range(0, 60, 2)
    }


def test_packs_of_two_iterables_are_told_apart(tmp_path):
    def packed(source, name, seq_len, too_long="split"):
        return tfshards.pack(source, tmp_path / name, seq_len=seq_len, too_long=too_long, workers=1)

    options = {"tokenizer": byte_tokenizer(tmp_path / "tokenizer"), "workers": 1}
    texts = ([f"{c * n}." for n in range(1, 40)] for c in "ab")
    a, b = (tfshards.tokenize(iter(own), tmp_path / own[0][0], **options) for own in texts)
    ours, theirs, asked = packed(a, "ours", 16), packed(b, "theirs", 16), a.select("number > 5")
    plan = Plan({ours: 1, theirs: 1}, global_batch_size=4, seed=0)
    steps = collections.defaultdict(set)
    for step in range(STEPS):
        for _, start, stop in (e for e in plan.examples(step) if e.dataset == ours.path):
            for number in range(ours.document_at(start), ours.document_at(stop - 1) + 1):
                steps[ours.origin(number)["row"] - 1].add(step)
    assert plan.exposures(asked, STEPS) == {n: sorted(steps[n]) for n in numbers(asked)}
    found = tfshards.find(plan.exclude(0, asked), "a" * 7, steps=STEPS)[ours.path]
    assert (len(found) > 30, found.report["num_trained"]) == (True, 0)
    assert len(packed([a, b], "both", 16, "truncate").select(asked)) == len(asked)
    longer = packed(a, "longer", 24, "truncate")
    for target, source in [(packed(longer, "twice", 16), asked), (a, ours.select("row = 39"))]:
        with pytest.raises(OptionError, match="cut by two runs of pack"):
            target.select(source)


def place_of(origin):
    return origin["file"], origin["row"]


def test_mistakes(made):
    data = made["tokens"]
    plan, first = Plan(data, global_batch_size=2, seq_len=8, seed=0), data.select(numbers=[0])
    assert plan.exposures(first - first, 9) == {}
    for arguments, message in [
        ((data, 9), "needs a selection"),
        ((first, -1), "stop_step must be"),
        ((first, 10**11), "fewer steps"),
        ((made["rows"].select(numbers=[0]), 9), "is in the plan's datasets"),
    ]:
        with pytest.raises(OptionError, match=message):
            plan.exposures(*arguments)
