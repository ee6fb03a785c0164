"""Any chain of adopt, reshard and export keeps every token, document and row."""

import itertools
import shutil

import hypothesis
import hypothesis.strategies as st
import numpy as np

import tfshards
from tests.support.datasets import token_dataset
from tests.support.text import documents_of

ONE = {"workers": 1}
EOS = 7


def reshard(data, folder, draw):
    sizes = {"shard_tokens": draw(st.integers(5, 90)), "record_tokens": draw(st.integers(1, 20))}
    store_as = draw(st.sampled_from(["list", "bytes"]))
    return tfshards.reshard(data, folder, **sizes, store_as=store_as, **ONE)


def shuffle(data, folder, draw):
    return tfshards.reshard(data, folder, seed=draw(st.integers(0, 9)), shard_tokens=40, **ONE)


def adopt(data, folder, draw):
    listed = tfshards.reshard(data, folder / "listed", shard_tokens=30, record_tokens=2, **ONE)
    return tfshards.adopt(listed.files, folder / "adopted", token_key="text", **ONE)


def export(data, folder, draw):
    to = draw(st.sampled_from(["memmap", "npy"]))
    tfshards.export(data, folder / "flat", to=to)
    (file,) = (folder / "flat").glob("text.*")
    dtype = {"dtype": "uint16"} if to == "memmap" else {}
    return tfshards.import_tokens(file, folder / "again", eos_id=EOS, **dtype, **ONE)


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.lists(st.integers(3, 30), min_size=1, max_size=9), st.data())
def test_tokens_and_documents(tmp_path_factory, lengths, choices):
    folder, ids = tmp_path_factory.mktemp("chain"), itertools.count(10)
    documents = [[*itertools.islice(ids, length - 1), EOS] for length in lengths]
    starts = np.cumsum([0, *lengths[:-1]])
    data = token_dataset(folder / "first", np.concatenate(documents), starts, 50, 8)
    moves = choices.draw(st.lists(st.sampled_from([reshard, shuffle, adopt, export]), max_size=4))
    for number, move in enumerate(moves):
        data = move(data, folder / str(number), choices.draw)
        found = documents_of(data)
        assert sorted(found) == sorted(documents)
        assert move is shuffle or found == documents
        assert data.tokens().tolist() == [*itertools.chain(*found)]
        documents = found


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(1, 40), st.lists(st.integers(0, 4), max_size=4))
def test_rows(tmp_path_factory, count, moves):
    folder = tmp_path_factory.mktemp("chain")
    rows = [{"n": n, "pair": [n, -n]} for n in range(count)]
    data = tfshards.write(rows, folder / "first", num_shards=3, **ONE)
    for number, move in enumerate(moves):
        to = folder / str(number)
        if move < 2:
            data = tfshards.reshard(data, to, num_shards=number + 1, seed=move or None, **ONE)
        elif move == 2:
            data = tfshards.adopt(data.files, to, **ONE)
        else:
            tfshards.export(data, to / "flat", to="npy" if move == 3 else "hdf5")
            columns = {name: to / f"flat/{name}.npy" for name in rows[0]}
            importer = tfshards.import_memmap if move == 3 else tfshards.import_hdf5
            data = importer(columns if move == 3 else to / "flat", to / "again", **ONE)
        found = [{name: np.asarray(row[name]).tolist() for name in row} for row in data]
        assert sorted(found, key=lambda row: row["n"]) == rows


def test_tokens_before_the_first_start_survive_a_shuffle(tmp_path, out):
    data = token_dataset(tmp_path / "whole", np.arange(1010), range(0, 1010, 71), 100, 16)
    (tmp_path / "later").mkdir()
    for file in data.files[1:]:
        shutil.copy(file, tmp_path / "later")
    adopted = tfshards.adopt(tmp_path / "later", token_key="text", **ONE)
    shuffled = tfshards.reshard(adopted, out, seed=0, **ONE)
    assert sorted(shuffled.tokens()) == list(range(100, 1010))


def test_a_merge_records_only_an_eos_that_all_have(tmp_path, out):
    both = [
        tfshards.tokenize(iter(["a b"]), tmp_path / eos, eos=eos, **ONE) for eos in ("auto", "none")
    ]
    for inputs, eos_id in [(both, None), (both[::-1], None), (both[:1] * 2, 50256)]:
        merged = tfshards.reshard(inputs, out, overwrite=True, **ONE)
        assert merged.manifest["tokenizer"]["eos_id"] == eos_id
