"""The collaters that every reader takes, on tensors."""

import pickle

import torch

import tfshards
from tests.support.padding import ROWS, SCHEMA, assert_padded


def test_masking(text):
    options = {"global_batch_size": 4, "seq_len": 50, "seed": 0, "stop_step": 2}
    options["collate"] = tfshards.masked_lm_collater(vocab_size=50257, mask_token_id=3)
    arrays = tfshards.numpy.train_batches(text, **options)
    for got, wanted in zip(tfshards.torch.train_batches(text, **options), arrays, strict=True):
        assert (got["inputs"] == 3).any()
        torch.testing.assert_close(got, {name: torch.tensor(wanted[name]) for name in wanted})


def test_padding(tmp_path):
    data = tfshards.write(ROWS, tmp_path, schema=SCHEMA, workers=1)
    options = {"global_batch_size": 4, "stride": 2, "offset": 1}
    options["collate"] = tfshards.pad_collater(pad_id=999, multiple=4)
    first, _, last = tfshards.torch.eval_batches(data, padding="repeat", **options)
    assert_padded(first, ROWS[2:4])
    assert (first["input_ids_mask"].dtype, first["words"]) == (torch.bool, [[b"a", b"a"], []])
    assert not last["loss_mask"].any()
    *_, empty = tfshards.torch.eval_batches(data, padding="none", **options)
    assert (empty["wide"].shape, empty["wide"].dtype) == ((0, 2, 4, 3), torch.int32)


def test_workers_give_the_batches_of_a_plan_that_groups(tmp_path):
    rows = [{"n": n, "ids": [n] * (n * n % 41 + 1)} for n in range(200)]
    data = tfshards.write(rows, tmp_path, workers=1)
    plan = tfshards.Plan(data, global_batch_size=4, seed=0, group_by_length=10)
    options = {"stride": 2, "offset": 1, "start_step": 3, "stop_step": 60}
    batches = tfshards.torch.train_batches(plan, collate=tfshards.pad_collater(), **options)
    loader = torch.utils.data.DataLoader(pickle.loads(pickle.dumps(batches)), None, num_workers=2)
    for step, batch in zip(range(3, 60), loader, strict=True):
        got = [batch["ids"][row, batch["ids_mask"][row]].tolist() for row in range(2)]
        assert got == [rows[each.start]["ids"] for each in plan.examples(step)[2:]]
