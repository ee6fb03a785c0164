"""Loss masks and packs in both readers, against what `Dataset` says of each document."""

import numpy as np
import pytest

import tfshards
from tests.support import chat

LENGTH = 200
READERS = {"graph": tfshards, "numpy": tfshards.numpy}


class Oracle:
    """One value of each kind for every position of a dataset's stream."""

    def __init__(self, data):
        self.is_packed, size = "num_padding" in data.manifest, data.num_tokens + LENGTH + 1
        self.ids, self.mask, self.document = np.zeros((3, size), int)
        for number in range(data.num_documents):
            span = slice(*data.document_range(number))
            self.ids[span], self.mask[span] = data.document(number), data.loss_mask(number)
            self.document[span] = number + 1

    def row(self, start):
        own, later = slice(start, start + LENGTH), slice(start + 1, start + LENGTH + 1)
        documents, targets = self.document[own], self.ids[later].copy()
        targets[-1] *= not self.is_packed
        positions = np.arange(LENGTH) - [list(documents).index(each) for each in documents]
        return {
            "inputs": self.ids[own],
            "targets": targets,
            "weights": self.mask[later],
            "segment_ids": (documents - documents[0] + 1) * (documents > 0),
            "positions": positions * (documents > 0),
        }


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("masks"), {"workers": 1, "shard_tokens": 3000}
    talks = chat.chat_dataset(folder, chat.conversations(120))
    texts = ("x" * (n % 90 + 1) for n in range(200))
    made = [
        tfshards.pack(talks, folder / "packs", seq_len=LENGTH, too_long="split", **options),
        tfshards.reshard(talks, folder / "windows", record_tokens=64, **options),
        tfshards.tokenize(texts, folder / "text", tokenizer=folder / "tokenizer", **options),
    ]
    sparse = chat.chat_dataset(folder, [chat.talk("a", "b" * n) for n in range(90, 120)], "sparse")
    made.append(tfshards.pack(sparse, folder / "raw", seq_len=LENGTH, store_as="bytes", **options))
    return {data.path: Oracle(data) for data in made}


def arrays(batches):
    return [{name: np.asarray(values) for name, values in each.items()} for each in batches]


@pytest.mark.parametrize("reader", READERS)
def test_one_mixture_of_packs_masked_windows_and_text(reader, sources):
    plan = tfshards.Plan(list(sources)[2], global_batch_size=4, seq_len=LENGTH, seed=0)
    plan = plan.change(3, source=dict.fromkeys(sources, 1))
    options = {"stride": 2, "offset": 1, "start_step": 1, "stop_step": 130, "segments": True}
    for step, batch in enumerate(arrays(READERS[reader].train_batches(plan, **options)), 1):
        assert batch["weights"].dtype == np.float32
        rows = [sources[each.dataset].row(each.start) for each in plan.examples(step)[2:]]
        np.testing.assert_equal(batch, {name: [row[name] for row in rows] for name in rows[0]})


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("number", [0, 1], ids=["packs", "windows"])
def test_an_evaluation_weighs_each_target_once(reader, number, sources):
    path, oracle = list(sources.items())[number]
    length = None if oracle.is_packed else LENGTH
    batches = arrays(READERS[reader].eval_batches(path, global_batch_size=7, seq_len=length))
    found = {name: np.concatenate([each[name] for each in batches]).ravel() for name in batches[0]}
    assert found["targets"][found["weights"] == 1].tolist() == oracle.ids[oracle.mask > 0].tolist()
    count = tfshards.open(path).num_tokens - (not oracle.is_packed)
    assert found["inputs"][:count].tolist() == oracle.ids[:count].tolist()


def test_an_epoch_has_every_pack_and_an_exclusion_takes_one_document_out(sources):
    path, oracle = next(iter(sources.items()))
    plan = tfshards.Plan(path, global_batch_size=1, seed=0).exclude(0, path, [5])
    batches = list(tfshards.numpy.train_batches(plan, epochs=1, with_ids=True))
    starts = sorted(int(each["example_start"][0]) for each in batches)
    assert starts == list(range(0, tfshards.open(path).num_tokens, LENGTH))
    assert sum(each["weights"].sum() for each in batches) == oracle.mask[oracle.document != 6].sum()


def test_packs_are_read_at_their_own_length(sources):
    path, problem = next(iter(sources)), "holds packs of 200 tokens, and seq_len is 100"
    with pytest.raises(tfshards.OptionError, match=problem):
        tfshards.Plan(path, global_batch_size=2, seed=0).change(5, seq_len=100)
    with pytest.raises(tfshards.OptionError, match=problem):
        tfshards.numpy.eval_batches(path, global_batch_size=2, seq_len=100)
