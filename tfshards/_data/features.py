"""Finds features that a schema lacks, which TensorFlow's parsers pass over in silence."""

import tensorflow as tf
from google.protobuf import descriptor_pb2

from tfshards._data.graph import unless

# An entry of a map takes at most this much more than its name if it has no list of values.
_EMPTY_BYTES = 5
_REMEDY = (
    "which the sample of the records lacked. Pass a schema of the fields that you want, or run "
    "`tfshards adopt`, which looks at every record."
)


def check_features(names: list[str], records: tf.Tensor, files: tf.Tensor) -> tf.Tensor:
    """Returns the records' `files`, or raises an error at a feature that is not in `names`."""
    # A record has a map of features, and perhaps one of feature lists. Each has entries, and an
    # entry begins with its name.
    for maps in _fields(records, ["first", "second"]):
        (entries,) = _fields(maps, ["first"])
        found = tf.strings.reduce_join(_fields(entries, ["first"])[0], -1)
        places = tf.where(tf.strings.length(entries) > tf.strings.length(found) + _EMPTY_BYTES)
        others, numbers = tf.raw_ops.ListDiff(x=tf.gather_nd(found, places), y=names)
        file = tf.gather(files, tf.gather(places[:, 0], numbers[:1]))
        files = unless(tf.size(others) > 0, [file, "has the feature", others[:1], _REMEDY], files)
    return files


def _fields(messages: tf.Tensor, names: list[str]) -> list[tf.Tensor]:
    """Returns the first or second field of any messages, unparsed and padded on a new last axis."""
    kinds = descriptor_pb2.FieldDescriptorProto
    fields = [
        kinds(name=name, number=number, type=kinds.TYPE_BYTES, label=kinds.LABEL_REPEATED)
        for number, name in enumerate(["first", "second"], 1)
    ]
    file = {"name": "pair.proto", "message_type": [{"name": "Pair", "field": fields}]}
    source = b"bytes://" + descriptor_pb2.FileDescriptorSet(file=[file]).SerializeToString()
    return tf.io.decode_proto(messages, "Pair", names, [tf.string] * len(names), source)[1]
