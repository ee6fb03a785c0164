"""The metadata with which TensorFlow Datasets reads a dataset's shards where they lie."""

import json
import os
import re
from collections.abc import Callable, Collection
from typing import Any

from tfshards._base import log
from tfshards._base.errors import DatasetError, OptionError
from tfshards._base.words import without_secrets
from tfshards._build.job import Job
from tfshards._flow.flow import Flow
from tfshards._format.columns import flatten
from tfshards._format.framing import FRAMING_BYTES
from tfshards._format.schema import STRINGS, Field
from tfshards._format.stored import Stored
from tfshards._inputs import exported, tfds
from tfshards._inputs.tfds_features import labels_file
from tfshards._sinks.exports.export import Export, claimed
from tfshards._storage import storage

_CLASSES = "tensorflow_datasets.core.features"
_LINKS = "-{SHARD_INDEX}.link"  # Users' globs for TFRecord files must not find these.


class Tfds(Export):
    """`files` has the content of each file to write, and `links` the target of each link."""

    def __init__(self, data: Stored, out_dir: str, split: str) -> None:
        super().__init__(data, out_dir)
        if not isinstance(split, str) or not re.fullmatch(r"(?a)\w+", split) or split == "all":
            raise OptionError(f"split must be one word, such as train; got {split!r}.")
        if not data.num_records:
            raise DatasetError(f"{data.path} is empty, and TFDS reads no empty split.")
        self.files, self.links = dict[str, bytes](), dict[str, str]()
        schema = data.manifest.record_schema(data.manifest.schema)
        # A field such as `a/b` is nested under `a`, unless some field's name is a prefix of
        # another's.
        is_flat = any(name.startswith(f"{other}/") for name in schema for other in schema)
        features = self._dict({(*([n] if is_flat else n.split("/")),): n for n in schema}, schema)
        about = {
            "name": split,
            "shardLengths": [str(shard.records) for shard in data.manifest.shards],
            "numBytes": str(data.size - FRAMING_BYTES * data.num_records),
            "filepathTemplate": self._template(out_dir, split + _LINKS),
        }
        folder = storage.base_name(without_secrets(data.path))
        name = "_".join(re.findall(r"[a-z0-9]+", folder.lower()))
        name = name if name[:1].isalpha() else f"data_{name}".rstrip("_")
        info = {"name": name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": [about]}
        for file, content in [(tfds.FEATURES, features), (tfds.INFO, info)]:
            self.files[file] = json.dumps(content, indent=1).encode()

    def run(self, job: Job, flow: Callable[[], Flow]) -> list[str]:
        out_dir, overwrite = self.out_dir, job.options.overwrite
        earlier = {} if overwrite else exported.unchanged_files(out_dir) or {}
        kept = earlier if self._join(out_dir, earlier) else {}
        names = [*self.links, *self.files]
        with claimed(out_dir, {name: {} for name in (*kept, *names)}, overwrite or bool(kept)):
            for name, target in self.links.items():
                storage.remove(url := storage.join(out_dir, name))
                with storage.reporting(url):
                    os.symlink(target, url)
            for name, content in self.files.items():
                storage.write(storage.join(out_dir, name), content)
        return names

    def _join(self, out_dir: str, earlier: Collection[str]) -> bool:
        """Adds the splits of the export in `out_dir`, whose files are named in `earlier`.

        Returns False, and adds nothing, if there is no such export or it already has this split.
        """
        if tfds.INFO not in earlier:
            return False
        info = json.loads(storage.read(storage.join(out_dir, tfds.INFO)))
        (own,) = json.loads(self.files[tfds.INFO])["splits"]
        if any(each["name"] == own["name"] for each in info["splits"]):
            return False
        for name in self.files.keys() - {tfds.INFO}:
            if storage.read_if_present(storage.join(out_dir, name)) != self.files[name]:
                raise DatasetError(
                    f"{self.data.path} has other fields or classes than the splits in {out_dir}. "
                    "Choose another out_dir, or pass --overwrite to replace them."
                )
        info["splits"].append(own)
        self.files[tfds.INFO] = json.dumps(info, indent=1).encode()
        return True

    def _template(self, out_dir: str, links: str) -> str:
        """Returns the template from which TFDS makes the shards' names.

        TFDS needs a split's files to be numbered in one series. Shards with other names are reached
        through symbolic links, which are named by the template `links`.
        """
        urls = [self.data.url(shard.name) for shard in self.data.manifest.shards]
        names = [storage.relative(url, out_dir) for url in urls]
        if outside := [url for url, name in zip(urls, names, strict=True) if url == name]:
            folder = storage.parent(outside[0])
            raise OptionError(f"out_dir must be a folder that holds the shards, such as {folder}.")
        first = names[0].replace("{", "{{").replace("}", "}}")
        for template in (re.sub(r"(.*)0{5,}(?!\d)", r"\1{SHARD_INDEX}", first, count=1), links):
            numbered = [tfds.shard_name(template, "", "", n, len(names)) for n in range(len(names))]
            if numbered == names and "{SHARD_INDEX}" in template:
                return template
        if not all(map(storage.is_local, [out_dir, *urls])):
            raise DatasetError(
                f"The shards of {self.data.path} are not numbered as one series, as TFDS needs. "
                "Run `tfshards reshard` on it first."
            )
        self.links = dict(zip(numbered, names, strict=True))
        return links

    def _dict(self, names: dict[tuple[str, ...], str], schema: Any, depth: int = 0) -> Any:
        features = {}
        for key in dict.fromkeys(keys[depth] for keys in names):
            own = {keys: name for keys, name in names.items() if keys[depth] == key}
            (keys, name), *_ = own.items()
            if len(keys) == depth + 1:
                features[key] = self._leaf(keys, name, schema[name])
            else:
                features[key] = self._dict(own, schema, depth + 1)
        return _feature("features_dict.FeaturesDict", "featuresDict", {"features": features})

    def _leaf(self, keys: tuple[str, ...], name: str, field: Field) -> Any:
        is_ragged_zlib = field.stored_as.startswith("zlib:") and field.is_ragged
        if field._is_listed or field.stored_as.startswith("chunks:") or is_ragged_zlib:
            raise DatasetError(
                f'{self.data.path}: "{name}" is stored as {field.stored_as}, which cannot be '
                "described to TFDS. Run `tfshards reshard` on it first."
            )
        names = self.data.manifest.class_names.get(name)
        is_int64 = field.stored_as == "int64_list" and field.dtype == "int64"
        if names and is_int64 and len(field.shape) < 2:
            # TFDS has a name on each line, and leaves out an empty one, which shifts the others.
            lines = (" ".join(s.splitlines()).strip() or f"({n})" for n, s in enumerate(names))
            self.files[labels_file(keys)] = "".join(f"{each}\n" for each in lines).encode()
            content: dict[str, Any] = {"numClasses": str(len(names))}
            label = _feature("class_label_feature.ClassLabel", "classLabel", content)
            for length in field.shape:
                content = {"feature": label, "length": str(length)}
                label = _feature("sequence_feature.Sequence", "sequence", content)
            return label
        if field.dtype == "string" and not field.shape:
            return _feature("text_feature.Text", "text", {})
        dtype = "string" if field.dtype in STRINGS else field.raw_dtype or field.dtype
        encoding = "none" if not field.raw_dtype else "zlib" if field._is_foreign else "bytes"
        if field.raw_dtype == "uint32":
            dtype = self._as_signed(name, field)
        shape = {"dimensions": list(map(str, field.shape))}
        content = {"shape": shape, "dtype": dtype, "encoding": encoding}
        return _feature("tensor_feature.Tensor", "tensor", content)

    def _as_signed(self, name: str, field: Field) -> str:
        """Returns "int32", after checking that it can hold the field's values.

        TensorFlow cannot decode raw bytes as uint32, and int32 gives the same values below 2**31.
        """
        if field.dtype == "uint32":
            schema = {name: self.data.manifest.schema[name]}
            for batch in self.data.rows(0, self.data.num_rows, schema):
                if flatten(batch[name]).values.max(initial=0) >= 2**31:
                    raise DatasetError(
                        f'{self.data.path}: TFDS cannot read raw uint32 values, as "{name}" has. '
                        "Run `tfshards reshard` on it with --store_as=list first."
                    )
            log.warning(
                f'TFDS cannot read raw uint32, so it gets "{name}" as the same int32 values.'
            )
        return "int32"


def _feature(python_class: str, key: str, content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"{_CLASSES}.{python_class}", key: content}
