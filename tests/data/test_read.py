import itertools
import shutil
from pathlib import Path

import pytest
import tensorflow as tf

import tfshards


@pytest.fixture(scope="module", params=["list", "bytes"])
def data(request, tmp_path_factory):
    texts = (f"document number {number}" for number in range(160))
    options = {"shard_tokens": 301, "record_tokens": 3, "store_as": request.param}
    return tfshards.tokenize(texts, tmp_path_factory.mktemp("data"), **options)


def listed(records):
    return [{name: value.tolist() for name, value in record.items()} for record in records]


def read(source, **options):
    return listed(tfshards.read(source, **options).as_numpy_iterator())


@pytest.mark.parametrize(("data", "stride"), [("list", 5), ("bytes", 1)], indirect=["data"])
def test_offsets_share_the_records_evenly(data, stride):
    readers = [tfshards.read(data, stride=stride, offset=offset) for offset in range(stride)]
    shares = [listed(each.as_numpy_iterator()) for each in readers]
    assert list(itertools.chain(*shares)) == listed(data)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert list(map(len, readers)) == list(map(len, shares))


def test_more_readers_than_records(out):
    data = tfshards.tokenize(iter(["a b c"]), out, record_tokens=2)
    assert [len(read(data, stride=4, offset=offset)) for offset in (2, 3)] == [0, 1]
    assert read(tfshards.tokenize(iter([]), out, overwrite=True)) == []


def test_interleaving_takes_from_the_shards_in_turn(data):
    stored = listed(data)
    turns = itertools.zip_longest(stored[:101], stored[101:202], stored[202:])
    assert read(data, cycle_length=3) == [record for turn in turns for record in turn if record]


def test_records_can_be_batched_and_fields_chosen(data):
    batch = next(iter(tfshards.read(data, schema={"text": ("int32", [-1])}).batch(4)))
    assert set(batch) == {"text"}
    assert batch["text"].dtype == tf.int32
    assert batch["text"].to_list() == data.tokens(0, 12).reshape(4, 3).tolist()


@pytest.mark.parametrize(
    "options",
    [{"stride": 0}, {"stride": 2, "offset": 2}, {"cycle_length": 0}, {"schema": {"x": "int8"}}],
)
def test_bad_options(data, options):
    with pytest.raises(tfshards.OptionError):
        tfshards.read(data, **options)


@pytest.mark.parametrize("change", ["append", "overwrite", "files"])
def test_a_saved_iterator_goes_on_only_with_its_own_data(change, out, tmp_path):
    def restored(source):
        tf.train.Checkpoint(rows=(rows := iter(tfshards.read(source)))).read(saved)
        return int(next(rows)["n"])

    first = tfshards.write(({"n": n} for n in range(9000)), out, workers=1)
    copy = shutil.copytree(out, tmp_path / "copy")
    next(begun := iter(tfshards.read(first.files if change == "files" else out)))
    saved = tf.train.Checkpoint(rows=begun).write(str(tmp_path / "saved"))
    options = {"overwrite" if change == "overwrite" else "append": True, "workers": 1}
    now = tfshards.write(({"n": n} for n in range(1, 9001)), out, **options)
    with pytest.raises(tf.errors.OpError, match=r"other data.*version=N"):
        restored(now.files if change == "files" else out)
    then = {"append": tfshards.open(out, version=1), "overwrite": copy, "files": first.files}
    assert restored(then[change]) == 1


@pytest.mark.parametrize("data", ["list"], indirect=True)  # Damage is found before any parsing.
def test_damage_names_the_shard(data, tmp_path):
    copy = tfshards.open(shutil.copytree(data, tmp_path / "copy"))
    records, shard = tfshards.read(copy), Path(copy.files[1])
    content = shard.read_bytes()
    for damaged in [content[:500] + b"??" + content[502:], content[:-1], None]:
        shard.write_bytes(damaged) if damaged else shard.unlink()
        with pytest.raises(tf.errors.OpError, match=r"tokens-00001\.tfrecord.*corrupt"):
            list(records)
        assert 0 < len(listed(records.ignore_errors().as_numpy_iterator())) < len(copy)
    with pytest.raises(tfshards.DatasetError, match=r"tokens-00001\.tfrecord is missing"):
        tfshards.read(copy)
