"""Datasets whose every value says where it came from."""

import numpy as np
import tensorflow as tf

import tfshards
from tfshards._build.build import Source, build
from tfshards._build.options import WriteOptions
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Task
from tfshards._flow.tokens import Tokens
from tfshards._format.origins import Origins
from tfshards._sinks.token_shards import TokenShards, TokenSizes


class OneBatch(Source):
    def __init__(self, columns, count, **content):
        self.batch, self.content = Batch(columns, Origins.unknown(count)), Content(**content)

    def open(self, job):
        return Flow([Task("all", None, 1)], lambda *_: iter([self.batch]), 1, content=self.content)


def token_dataset(path, ids, starts=(0,), shard_tokens=1000, record_tokens=64, store_as="list"):
    tokens = Tokens(np.asarray(ids), np.asarray(starts))
    source = OneBatch(tokens, len(starts), max_id=int(max(ids)))
    options = WriteOptions(store_as=store_as, workers=1)
    sink = TokenShards(path, TokenSizes(shard_tokens, record_tokens), options)
    return build("test", source, [], sink, options)


def example(row):
    def feature(value):
        values = [value] if isinstance(value, bytes) else np.ravel(value).tolist()
        if isinstance(value, bytes) or (values and isinstance(values[0], bytes)):
            return tf.train.Feature(bytes_list={"value": values})
        if values and isinstance(values[0], float):
            return tf.train.Feature(float_list={"value": values})
        return tf.train.Feature(int64_list={"value": values})

    features = {name: feature(value) for name, value in row.items()}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write_files(folder, rows, counts, compression="", name="part-{:03}.tfrecord"):
    """Writes `counts[i]` of the rows to file `i`, with TensorFlow's own writer."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = iter(rows)
    for number, count in enumerate(counts):
        with tf.io.TFRecordWriter(str(folder / name.format(number)), compression) as writer:
            for _ in range(count):
                writer.write(example(next(rows)))
    return folder


def numbered_rows(path, counts, first=0):
    rows = (
        {"n": n, "twice": [n, n], "some": [n] * (n % 3)} for n in range(first, first + sum(counts))
    )
    return tfshards.adopt(write_files(path, rows, counts), workers=1)


def listed(dataset):
    def plain(value):
        return (
            value.to_list()
            if isinstance(value, tf.RaggedTensor)
            else np.asarray(value.numpy(), object).tolist()
        )

    return [{name: plain(value) for name, value in batch.items()} for batch in dataset]


def share_of(batches, stride, offset):
    """One host's rows of some global batches."""

    def own(rows):
        size = len(rows) // stride
        return rows[offset * size : (offset + 1) * size]

    return [{name: own(rows) for name, rows in batch.items()} for batch in batches]


def numpy_listed(batches):
    """`listed` for the numpy readers, which start at once where a graph takes seconds."""

    def plain(values):
        return [np.asarray(row, object).tolist() for row in values]

    return [{name: plain(values) for name, values in batch.items()} for batch in batches]


def global_batches(reader, source, stride=1, steps=-1, **options):
    """Joins every host's rows, in offset order. Each host is a graph, so prefer `share_of`."""
    hosts = [
        listed(reader(source, stride=stride, offset=n, **options).take(steps))
        for n in range(stride)
    ]
    return [
        {name: [row for part in parts for row in part[name]] for name in parts[0]}
        for parts in zip(*hosts, strict=True)
    ]
