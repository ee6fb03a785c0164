"""`pad_collater`, against `np.pad` of the rows that were written."""

import pickle

import numpy as np
import pytest

import tfshards
from tests.support.padding import PADDING, ROWS, SCHEMA, assert_padded


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tfshards.write(ROWS, tmp_path_factory.mktemp("uneven"), schema=SCHEMA, workers=1)


@pytest.mark.parametrize(
    ("library", "padding"),
    [(tfshards, "zeros"), *((tfshards.numpy, each) for each in ("zeros", "repeat", "none"))],
)
def test_an_evaluation_is_padded_and_its_filler_has_no_targets(data, library, padding):
    collate = pickle.loads(pickle.dumps(tfshards.pad_collater(pad_id=999, multiple=4)))
    options = {"global_batch_size": 4, "stride": 2, "offset": 1, "padding": padding}
    first, second, last = library.eval_batches(data, collate=collate, **options)
    assert_padded(first, ROWS[2:4])
    assert_padded(second, ROWS[6:8])
    assert not np.any(last["loss_mask"])
    assert np.all(np.asarray(last["labels"]) == -100)
    assert np.any(last["input_ids_mask"]) == (padding == "repeat")
    assert last["wide"].shape == (0 if padding == "none" else 2, 2, 4, 3)
    assert len(last["words"].numpy() if library is tfshards else last["words"]) == len(last["n"])


def test_a_length_gives_one_shape_and_an_excluded_row_has_no_targets(data):
    plan = tfshards.Plan(data, global_batch_size=4, seed=0).exclude(0, data, [1, 2, 3])
    collate = tfshards.pad_collater({"input_ids": 7, "scores": -1}, length=12)
    for batch in tfshards.numpy.train_batches(plan, epochs=2, collate=collate, collate_size=2):
        assert {batch[name].shape for name in PADDING if name != "wide"} == {(2, 2, 12)}
        assert [batch[name][0, 0, -1] for name in ("input_ids", "scores", "age")] == [7, -1, 0]
        assert np.array_equal(batch["loss_mask"].any(-1), ~np.isin(batch["n"], [1, 2, 3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 2}, "has the length . *. Raise the length"),
        ({"length": {"n": 2}}, 'length names "n"'),
        ({"pad_id": 2**31}, "cannot hold the padding 2147483648"),
        ({"pad_id": None}, "pad_id"),
        ({"multiple": 0}, "multiple"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(tfshards.OptionError, match=message):
        collate = tfshards.pad_collater(**options)
        list(tfshards.numpy.eval_batches(data, global_batch_size=9, collate=collate))


def test_it_can_be_called_on_a_batch_of_vectors(data):
    (batch,) = tfshards.numpy.eval_batches(data, global_batch_size=9)
    collate = tfshards.pad_collater(5, 1)
    with pytest.raises(tfshards.OptionError, match='"wide" have several axes'):
        collate(batch)
    own = collate({"x": batch["input_ids"], "x_mask": batch["loss_mask"]})
    assert (list(own), own["x"][0, -1], own["x_mask"][0, -1]) == (["x", "x_mask"], 5, 0)
    with pytest.raises(tfshards.OptionError, match='"x_mask", which pad_collater would replace'):
        collate({"x": batch["input_ids"], "x_mask": batch["n"]})
