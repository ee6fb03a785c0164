"""The collaters that every reader takes, on tensors."""

import torch

import tfshards
from tests.support.padding import ROWS, SCHEMA, assert_padded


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
