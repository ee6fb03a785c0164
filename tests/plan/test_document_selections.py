"""A selection gives the batches of its copy, in every reader."""

import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfshards
from tests.support import chat
from tests.support.crawl import crawl, ids_of, numbers, pages
from tests.support.datasets import listed, numpy_listed, share_of, write_files
from tfshards import DatasetError, InputError, OptionError, Plan

# The long pages leave gaps that a reader jumps over, and the others gaps that it reads through.
PAGES = [{**e, "text": e["text"] * 900} if n % 50 == 9 else e for n, e in enumerate(pages(300))]
SHORT = [number for number, each in enumerate(PAGES) if len(each["text"]) < 99]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("selections")
    talks = chat.conversations(200)
    talks[50::50] = [chat.talk("Long?", "a" * 20_000)] * 3
    raw = crawl(folder, PAGES, "raw", store_as="bytes", record_tokens=100)
    # Another program's records, of many lengths.
    ids, starts = raw.tokens(), [raw.document_range(n)[0] for n in range(300)]
    cuts = [*range(0, 3000, 70), *range(45_000, len(ids), 50_000), len(ids)]
    records = (
        {"text": ids[a:b], "document_starts": [n - a for n in starts if a <= n < b]}
        for a, b in itertools.pairwise(cuts)
    )
    files = write_files(folder / "adopted", records, [20, len(cuts) - 21])
    return {
        "list": crawl(folder, PAGES),
        "bytes": raw,
        "chat": chat.chat_dataset(folder, talks, shard_tokens=3000),
        "adopted": tfshards.adopt(files, token_key="text", workers=1),
    }


def copy_of(selection, path):
    """Makes the copy, and checks it against the dataset's own documents."""
    copy, data = tfshards.reshard(selection, path, workers=1), tfshards.open(selection.path)
    expected = [data.document(number) for number in numbers(selection)]
    np.testing.assert_array_equal(copy.tokens(), np.concatenate(expected))
    return copy


def plan_of(one, other, shuffle="fine", size=4):
    plan = Plan(one, global_batch_size=size, seed=1, seq_len=8, max_seq_len=16, shuffle=shuffle)
    plan = plan.change(5, source={one: 1, other: 2}, seq_len=16).skip(9, 3)
    return plan.change(12, source=[other, one], global_batch_size=2 * size)


@settings(max_examples=20)
@given(
    kinds=st.tuples(*[st.sampled_from(["list", "bytes", "chat", "adopted"])] * 2),
    share=st.sampled_from([0.05, 0.5, 0.95]),
    seed=st.integers(0, 99),
    shuffle=st.sampled_from(["fine", "coarse", "full"]),
    stride=st.sampled_from([1, 2, 4]),
    start=st.sampled_from([0, 3, 11, 500]),
)
def test_the_numpy_reader_gives_the_batches_of_the_copy(
    datasets, tmp_path_factory, kinds, share, seed, shuffle, stride, start
):
    folder, rng = tmp_path_factory.mktemp("copies"), np.random.default_rng(seed)
    chosen = [
        datasets[kind].select(numbers=[n, 199, *np.flatnonzero(rng.random(200) < share)])
        - datasets[kind].select(numbers=[1 - n])
        for n, kind in enumerate(kinds)
    ]
    copies = [copy_of(each, folder / str(n)) for n, each in enumerate(chosen)]
    options = {"start_step": start, "stop_step": start + 16, "segments": True, "with_ids": True}
    expected = numpy_listed(tfshards.numpy.train_batches(plan_of(*copies, shuffle), **options))
    plan_of(*chosen, shuffle).save(folder / "plan.json")
    for offset in range(stride):
        plan = Plan.load(folder / "plan.json") if offset else plan_of(*chosen, shuffle)
        found = tfshards.numpy.train_batches(plan, stride=stride, offset=offset, **options)
        assert numpy_listed(found) == share_of(expected, stride, offset)


@pytest.mark.parametrize("kinds", [("chat", "bytes"), ("list", "list"), ("adopted", "adopted")])
def test_the_graph_gives_the_batches_of_the_copy(datasets, tmp_path, kinds, small_blocks):
    chosen = [
        datasets[k].select(f"number % 3 > {n} AND num_tokens < 999") for n, k in enumerate(kinds)
    ]
    copies = [copy_of(each, tmp_path / str(n)) for n, each in enumerate(chosen)]
    options = {"stop_step": 60, "segments": True, "stride": 2, "offset": 1}
    expected = tfshards.numpy.train_batches(plan_of(*copies, size=16), **options)
    assert listed(tfshards.train_batches(plan_of(*chosen, size=16), **options)) == numpy_listed(
        expected
    )


def test_an_evaluation_and_read_give_those_of_the_copy(datasets, tmp_path, monkeypatch):
    # Several runs then share a load, and each one's last target is the next one's first token.
    monkeypatch.setattr("tfshards._plan.groups._LONGEST_RUN_BYTES", 100)
    datasets["chat"].select("id % 3 > 0 AND id <> 100").save(path := tmp_path / "some")
    copy = copy_of(tfshards.open(path), tmp_path / "copy")
    options = {"global_batch_size": 64, "seq_len": 7, "segments": True}
    expected = numpy_listed(tfshards.numpy.eval_batches(copy, **options))
    assert numpy_listed(tfshards.numpy.eval_batches(path, **options)) == expected
    assert listed(tfshards.eval_batches(path, **options)) == expected
    records = [{name: values.tolist() for name, values in record.items()} for record in copy]
    assert listed(tfshards.read(path, stride=2, offset=1)) == records[len(records) // 2 :]


def test_rows_have_the_order_of_a_lookup_and_can_be_evaluated(tmp_path):
    rows = ({"n": n, "label": n % 3} for n in range(200))
    data = tfshards.write(rows, tmp_path / "rows", index_fields=["label"], num_shards=3, workers=1)
    data.select("label = 1").save(path := tmp_path / "ones")
    options = {"global_batch_size": 4, "seed": 0, "stop_step": 40}
    expected = numpy_listed(tfshards.numpy.train_batches(data.where("label", 1), **options))
    assert numpy_listed(tfshards.numpy.train_batches(path, **options)) == expected
    batches = numpy_listed(tfshards.numpy.eval_batches(path, global_batch_size=8, padding="none"))
    assert [n for batch in batches for n in batch["n"]] == list(range(1, 200, 3))
    assert (
        listed(tfshards.eval_batches(data.where("label", 1), global_batch_size=8, padding="none"))
        == batches
    )


def test_rows_that_share_records_can_be_selected(tmp_path):
    files = write_files(tmp_path / "files", ({"n": [2 * n, 2 * n + 1]} for n in range(20)), [9, 11])
    some = tfshards.adopt(files, samples_per_example=2, workers=1).select("n % 3 = 0")
    expected = list(range(0, 40, 3))
    assert (
        [row["n"] for row in some] == [row["n"] for row in listed(tfshards.read(some))] == expected
    )
    (batch,) = tfshards.numpy.eval_batches(some, global_batch_size=20, padding="none")
    assert batch["n"].tolist() == expected


def test_examples_traces_and_exclusions_use_the_datasets_numbers(datasets, tmp_path):
    data = datasets["list"]
    some = data.select(numbers=SHORT[::2])
    dropped, sizes = SHORT[::3], {"global_batch_size": 8, "seed": 0, "seq_len": 16}
    plan = Plan(some, **sizes).exclude(2, data.select(numbers=dropped))
    assert plan == Plan(some, **sizes).exclude(2, data, dropped) != Plan(some, **sizes)
    owners = np.array([n for n in SHORT[::2] for _ in ids_of(PAGES[n])])
    for step, batch in enumerate(tfshards.numpy.train_batches(plan, stop_step=5)):
        traced = tfshards.trace(plan, step)
        for row, (name, start, stop) in enumerate(plan.examples(step)):
            assert tfshards.open(name).tokens(start, stop).tolist() == batch["inputs"][row].tolist()
            is_dropped = np.isin(owners[start + 1 : stop + 1], dropped) & (step >= 2)
            assert batch["weights"][row].tolist() == (~is_dropped).tolist()
            assert [
                (e["number"], e["origin"]["row"] - 1, e["excluded"])
                for e in traced[row]["documents"]
            ] == [(n, n, n in dropped and step >= 2) for n in np.unique(owners[start:stop])]
    number = traced[0]["documents"][0]["number"]
    assert traced[0] in tfshards.trace(plan, 4, document=number)
    assert tfshards.trace(plan, document=SHORT[1]) == []
    assert json.loads(repr(tfshards.trace(plan, 0, json=True)))[0]["dataset"] == plan.datasets[0]
    some.save(tmp_path / "some")
    assert plan.epochs(9)[some] == plan.epochs(9)[tmp_path / "some"] > 0
    assert pickle.loads(pickle.dumps(plan)).examples(3) == plan.examples(3)


def test_a_conversation_is_excluded_from_the_packs_that_were_made_of_it(datasets, tmp_path):
    chats = datasets["chat"].select("num_tokens < 999")
    packs = tfshards.pack(chats, tmp_path / "packs", seq_len=300, workers=1)
    plan = Plan(packs, global_batch_size=2, seed=0)
    found = [n for n in range(packs.num_documents) if packs.origin(n)["id"] in (3, 77)]
    assert plan.exclude(1, datasets["chat"].select(numbers=[3, 77])) == plan.exclude(
        1, packs, found
    )
    again = tfshards.reshard(packs, tmp_path / "again", store_as="bytes", workers=1)
    both, two = plan.change(1, source=[chats, again]), datasets["chat"].select(numbers=[3, 77])
    expected = both.exclude(1, packs, found).exclude(1, chats, [3, 77]).exclude(1, again, found)
    assert both.exclude(1, two) == expected
    with pytest.raises(OptionError, match=r"Nothing of .* is in the plan's datasets"):
        plan.exclude(1, datasets["list"].select(numbers=[3]))
    with pytest.raises(OptionError, match="needs a selection"):
        plan.exclude(1, packs)


def test_a_plan_calls_a_selection_by_its_condition(datasets):
    data, sizes = datasets["list"], {"global_batch_size": 2, "seed": 0, "seq_len": 8}
    with pytest.raises(DatasetError, match=r"where lang = 'xx' .* has 0 tokens"):
        Plan(data.select("lang = 'xx'"), **sizes)
    shown = repr(tfshards.inspect(Plan(data.select("url <> 'a/b'"), **sizes)))
    assert "  data where url <> 'a/b' [" in shown
    unique = data.select("number > 9")
    groups = (unique - unique.select("number = 20")).group_by("lang")
    shown = repr(tfshards.inspect(Plan({groups["de"]: 1, groups["en"]: 3}, **sizes)))
    assert "data where ... lang = 'de' 25%, data where ... lang = 'en' 75%" in shown
    assert "data where (number > 9) AND NOT (number = 20) AND (lang = 'de') [" in shown


def test_a_run_on_a_selection_resumes_after_an_append(tmp_path):
    def plan_on(source):
        return Plan(source, global_batch_size=2, seed=0, seq_len=8)

    def resumed(plan):
        return numpy_listed(tfshards.numpy.train_batches(plan, start_step=5, stop_step=9))

    some = crawl(tmp_path, pages(50)).select("lang = 'en'")
    some.save(tmp_path / "some")
    plan_on(some).save(path := tmp_path / "plan.json")
    expected = resumed(plan_on(some))
    grown = crawl(tmp_path, pages(50, 50), part="b", append=True)
    with pytest.raises(OptionError, match="has been appended to"):
        resumed(plan_on(grown.select("lang = 'en'")))
    first = tfshards.open(grown.path, version=1).select("lang = 'en'")
    for plan in (plan_on(tmp_path / "some"), plan_on(first), Plan.load(path)):
        assert resumed(plan) == resumed(plan.change(2, source=tmp_path / "some")) != []
        assert resumed(plan) == expected
    assert tfshards.inspect(path)["sources"][0]["not_taken_in"] == 0
    content = json.loads(path.read_text())
    content["datasets"]["data"]["selection"]["members"] = "AAAA"
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="the selection of data cannot be read"):
        Plan.load(path)
