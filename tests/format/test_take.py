"""Many rows, documents and origins by their numbers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfshards
from tests.support.datasets import token_dataset, write_files
from tests.support.rows import DTYPES, SHAPES, assert_same_value, random_rows

SCHEMA = {
    f"f{number}": tfshards.Field(dtype, SHAPES[number % len(SHAPES)])
    for number, dtype in enumerate(DTYPES)
}


@pytest.fixture(params=[300, 1 << 20])
def batch_bytes(request, monkeypatch):
    monkeypatch.setattr("tfshards._format.stored._READ_BYTES", request.param)
    if request.param == 300:
        monkeypatch.setattr("tfshards._format.fetching._RECORDS_AT_ONCE", 50)
        monkeypatch.setattr("tfshards._format.fetching._INDEXES_AT_ONCE", 2)
        monkeypatch.setattr("tfshards._format.fetching.NEAR_BYTES", 0)
        monkeypatch.setattr("tfshards._format.origins_file._PAGES_AT_ONCE", 2)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows, out = random_rows(np.random.default_rng(0), SCHEMA, 384), tmp_path_factory.mktemp("rows")
    return tfshards.write(rows, out, schema=SCHEMA, num_shards=3, workers=1), rows


def random_lengths(rng, count):
    return rng.choice([1, 2, 9, 150], count, p=[0.3, 0.3, 0.37, 0.03])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Documents of very different lengths, whose kept field makes large files of origins."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("corpus")
    lengths = random_lengths(rng, 3000)
    kept = [rng.bytes(100).hex() for _ in lengths]
    lines = (
        json.dumps({"text": " a" * n, "id": key}) for n, key in zip(lengths, kept, strict=True)
    )
    (folder / "in.jsonl").write_text("\n".join(lines))
    options = {"shard_tokens": 8000, "record_tokens": 16, "keep": ["id"], "workers": 1}
    data = tfshards.tokenize(folder / "in.jsonl", folder / "data", **options)
    origins = [
        {"file": str(folder / "in.jsonl"), "row": row, "id": key} for row, key in enumerate(kept, 1)
    ]
    return data, [[257] * length + [50256] for length in lengths], origins


def test_take_gives_the_rows_that_were_written(table, batch_bytes):
    data, rows = table
    numbers = [383, 0, 127, 128, -1, 63, 64, 0, *np.random.default_rng(0).integers(0, 384, 150)]
    batch = data.take(numbers)
    (whole,) = tfshards.numpy.eval_batches(data, global_batch_size=len(rows))
    assert list(batch) == list(data.schema)
    for name, values in batch.items():
        assert (values.dtype, values.shape[1:]) == (whole[name].dtype, whole[name].shape[1:])
        assert data.take([])[name].shape == (0, *values.shape[1:])
        for number, value in zip(numbers, values, strict=True):
            assert_same_value(value, rows[number][name])
    square = data.take(np.array([[5, 1, 2], [1, 9, 9]], np.uint8), ["f2", "f5"])
    assert {name: each.shape for name, each in square.items()} == {"f2": (2, 3, 5), "f5": (2, 3)}
    assert_same_value(square["f2"][1, 1], rows[9]["f2"])


def test_a_selection_takes_by_the_numbers_of_the_dataset(table):
    data, rows = table
    some = data.select(numbers=[7, 200, 300])
    assert_same_value(some.take(some.row_numbers()[[2, 0]], "f2")["f2"][0], rows[300]["f2"])
    with pytest.raises(tfshards.RangeError, match=r"does not have row 0 of .* row_numbers\(\)"):
        some.take([7, 0])


def test_take_from_records_that_hold_several_rows(tmp_path, batch_bytes):
    records = ({"n": [3 * n, 3 * n + 1, 3 * n + 2], "record": n} for n in range(90))
    files = write_files(tmp_path, records, [64, 1, 25])
    data = tfshards.adopt(files, samples_per_example=3, workers=1)
    numbers = np.random.default_rng(0).integers(0, 270, 200)
    batch = data.take(numbers)
    assert batch["n"].ravel().tolist() == numbers.tolist()
    assert batch["record"].ravel().tolist() == (numbers // 3).tolist()


@pytest.mark.parametrize(
    ("numbers", "fields", "message"),
    [
        ([1, 384], None, "has 384 rows, numbered from 0; asked for number 384"),
        ([-385], None, "asked for number -385"),
        (np.array([2**64 - 1], np.uint64), None, "asked for number 18,446"),
        ([True, False], None, "numbers must list rows by their whole numbers"),
        ([1.0], None, "numbers must list rows"),
        ([1], ["f0", "nope"], "has no field 'nope'. It has f0, "),
    ],
)
def test_take_refuses(table, numbers, fields, message):
    with pytest.raises(tfshards.Error, match=message):
        table[0].take(numbers, fields)


def test_take_names_a_damaged_record_and_needs_no_other(tmp_path):
    data = tfshards.write([{"n": b"%05d" % n} for n in range(200)], tmp_path / "a", num_shards=1)
    shard = Path(data.files[0])
    content = shard.read_bytes()
    shard.write_bytes(content.replace(b"00150", b"00151"))
    assert data.take([149, 151])["n"].tolist() == [b"00149", b"00151"]
    with pytest.raises(tfshards.DatasetError, match=f"byte {len(content) // 200 * 150:,} fails"):
        data.take(range(0, 200, 2))
    shard.write_bytes(content[:-1])
    with pytest.raises(tfshards.DatasetError, match="is cut short"):
        data.take([3, 199])
    shutil.rmtree(data.path)
    tfshards.write([{"n": b"%05d" % n} for n in range(1, 201)], data.path, num_shards=1)
    with pytest.raises(tfshards.DatasetError, match="was replaced"):
        data.take([3])


@pytest.fixture(scope="module")
def plain_and_packed(tmp_path_factory):
    """Two datasets of the same 150 documents, each with its documents' ids in its own order."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("documents")
    ids = [rng.integers(0, 1000, length).tolist() for length in random_lengths(rng, 150)]
    starts = np.cumsum([0, *map(len, ids[:-1])])
    plain = token_dataset(folder / "a", np.concatenate(ids), starts, 100, 16)
    packed = tfshards.pack(plain, folder / "b", seq_len=160, workers=1)
    stream = packed.tokens().tolist()
    repacked = [stream[slice(*packed.document_range(number))] for number in range(150)]
    assert sorted(repacked) == sorted(ids)
    return (plain, ids), (packed, repacked)


@pytest.mark.parametrize("is_packed", [False, True])
def test_documents_in_any_order(plain_and_packed, is_packed, batch_bytes):
    data, ids = plain_and_packed[is_packed]
    for count in (0, 1, 20, 400):
        numbers = [*np.random.default_rng(count).integers(0, 150, count), -1, 0][: count * 2]
        assert [each.tolist() for each in data.documents(numbers)] == [ids[n] for n in numbers]
    (taken,) = data.select(numbers=[3, 149]).take([149, 3]).values()
    assert [each.tolist() for each in taken] == [ids[149], ids[3]]
    assert data.take([2])["text"][0].tolist() == data[2]["text"].tolist()


def test_origins_in_any_order(corpus, batch_bytes):
    data, _, origins = corpus
    numbers = [-1, 0, 255, 256, 0, *np.random.default_rng(0).integers(0, 3000, 30)]
    assert data.origins(numbers) == [origins[number] for number in numbers]
    assert data.origins([]) == []


def test_a_store_gets_few_requests(corpus, table, cloud):
    data, documents, origins = corpus
    for name, each in {"tokens": data, "rows": table[0]}.items():
        cloud.put({path.name: path.read_bytes() for path in Path(each.path).iterdir()}, name)
    tokens, rows = (tfshards.open(f"{cloud.web}/{name}") for name in ("tokens", "rows"))
    numbers = np.random.default_rng(0).integers(0, 384, 100)
    cloud.count_afresh()
    assert [each.tolist() for each in tokens.documents(numbers * 7)] == [
        documents[number] for number in numbers * 7
    ]
    assert tokens.origins(numbers * 7) == [origins[number] for number in numbers * 7]
    assert cloud.requests.total() <= 4 * len(data.files) + 2
    cloud.count_afresh()
    assert_same_value(rows.take(numbers)["f2"], np.stack([table[1][n]["f2"] for n in numbers]))
    assert cloud.requests.total() == 2 * len(rows.files) + 1
