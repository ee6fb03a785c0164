"""BERT's masking of token windows."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.datasets import listed, share_of, token_dataset
from tests.support.rows import assert_same_value

MASKING = {"vocab_size": 5000, "mask_token_id": 3, "never_mask": [1, 2]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    ids = np.random.default_rng(0).integers(10, 5000, 60_030)
    ids[::10], ids[9::10] = 1, 2
    return token_dataset(tmp_path_factory.mktemp("masked") / "data", ids, shard_tokens=2**16)


def test_the_shares_are_berts_and_some_ids_are_spared(data):
    collate = tfshards.masked_lm_collater(**MASKING)
    (batch,) = tfshards.eval_batches(data, global_batch_size=610, seq_len=100, collate=collate)
    batch = {name: values.numpy() for name, values in batch.items()}
    ids, chosen = np.pad(data.tokens()[:-1], (0, 971)).reshape(610, 100), batch["weights"] == 1
    assert np.array_equal(batch["targets"], ids)
    assert np.array_equal(batch["inputs"][~chosen], ids[~chosen])
    assert ids[chosen].min() >= 10
    assert chosen.sum(axis=1).tolist() == ((ids >= 10).sum(axis=1) * 15 // 100).tolist()
    assert np.mean(batch["inputs"][chosen] == 3) == pytest.approx(0.8, abs=0.02)
    assert np.mean(batch["inputs"][chosen] == ids[chosen]) == pytest.approx(0.1, abs=0.02)
    for row, is_used in enumerate(batch["masked_lm_weights"] == 1):
        positions = batch["masked_lm_positions"][row][is_used]
        assert sorted(positions) == np.flatnonzero(chosen[row]).tolist()
        assert batch["masked_lm_ids"][row][is_used].tolist() == ids[row, positions].tolist()


def test_the_masks_are_the_same_on_any_hosts(data):
    options = {"global_batch_size": 4, "seq_len": 50, "seed": 0, "stop_step": 3, "collate_size": 2}
    options["collate"] = tfshards.masked_lm_collater(**MASKING)
    one = listed(tfshards.train_batches(data, **options))
    assert listed(tfshards.train_batches(data, stride=2, offset=1, **options)) == share_of(
        one, 2, 1
    )
    assert one[0]["weights"] != one[1]["weights"]
    arrays = tfshards.numpy.train_batches(data, **options)
    assert [{name: each[name].tolist() for name in each} for each in arrays] == one


@pytest.mark.parametrize(("seed", "most"), [([-5, 2**63 - 1], 3), (7, None), ([1, 2], 40)])
def test_numpy_draws_what_tensorflow_draws(seed, most):
    collate = tfshards.masked_lm_collater(**MASKING, mask_rate=0.7, max_predictions=most)
    ids = np.random.default_rng(0).integers(0, 20, (3, 31), np.int32)
    batch = {"inputs": ids, "weights": np.float32(ids < 18)}
    wanted = collate({name: tf.constant(values) for name, values in batch.items()}, seed)
    for name, values in pickle.loads(pickle.dumps(collate))(batch, seed).items():
        assert_same_value(values, wanted[name].numpy())


@pytest.mark.parametrize("bad", [{"never_mask": "101"}, {"mask_rate": 15}, {"vocab_size": None}])
def test_bad_options(bad):
    with pytest.raises(tfshards.OptionError, match=next(iter(bad))):
        tfshards.masked_lm_collater(**MASKING | bad)


def test_only_targets_are_chosen():
    collate = tfshards.masked_lm_collater(vocab_size=99, mask_token_id=3, mask_rate=1.0)
    # The targets are the tokens at 3, 4 and 5, and each weight comes one place earlier.
    batch = {"inputs": np.arange(10, 18, dtype=np.int32)[None]}
    batch["weights"] = np.float32([[0, 0, 1, 1, 1, 0, 0, 0]])
    assert np.flatnonzero(collate(batch, [0, 0])["weights"]).tolist() == [3, 4]
