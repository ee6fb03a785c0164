"""A plan as a JSON file. `docs/format.md` describes it."""

import json
import math
import posixpath
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from tfshards._base.errors import (
    DatasetError,
    InputError,
    OptionError,
    RangeError,
    check_choice,
    check_int,
)
from tfshards._base.words import without_secrets
from tfshards._format import layout
from tfshards._format.manifest import find_manifest, has_manifest
from tfshards._format.selection import Where
from tfshards._format.stored import Stored
from tfshards._order.blocks import SHUFFLES, Entry, Stream
from tfshards._order.lanes import MAX_LANES
from tfshards._order.shares import MAX_SOURCES
from tfshards._order.shuffle import Source
from tfshards._order.timeline import MAX_SEQ_LEN, MAX_STEPS, Change, Settings, Timeline
from tfshards._plan import datasets, mixing, parts
from tfshards._plan.exclusions import Exclusion, check_total
from tfshards._storage import storage

_FORMAT = "tfshards-plan"
_FORMAT_VERSION = 1
_MAX_BYTES = 1 << 29
_KEYS = (
    "format",
    "format_version",
    "seed",
    "lanes",
    "shuffle",
    "max_seq_len",
    "datasets",
    "stages",
    "exclusions",
)
_EXCLUSION_KEYS = ("step", "dataset", "numbers", "cache")
_STAGE_KEYS = ("step", "source", "global_batch_size", "seq_len", "skip")


Saved = tuple[Timeline, dict[str, Stored], tuple[Exclusion, ...]]


def write(
    url: str, timeline: Timeline, opened: Mapping[str, Stored], exclusions: Sequence[Exclusion]
) -> None:
    if (found := storage.info(url)) and (found["type"] != "file" or found["size"]):
        try:
            _content(url)
        except InputError:
            raise OptionError(f"{url} exists, and is no plan. Choose another name.") from None
    storage.make_folder(folder := storage.parent(url))
    has_tokens = timeline.sources[0].stream.row_bytes is None
    labels, described = dict[Stream, str](), dict[str, Any]()
    for source in timeline.sources:
        data, shards = opened[source.stream.name], source.stream.shards
        label = labels[source.stream] = _label(
            storage.base_name(without_secrets(data.path)), described
        )
        described[label] = {
            "path": without_secrets(_relative(data.path, folder)),
            "absolute_path": without_secrets(data.path),
            "sha256": datasets.content_digest(data.manifest, shards.stop),
            **({"copy": source.stream.copy} if source.stream.copy else {}),
            **_condition(source.stream.entry.where),
            **({"first_shard": shards.start} if shards.start else {}),
            "shards": len(shards),
            **_order_of(source),
        }
    stages = [
        {
            "step": change.step,
            "source": change.weights and [[labels[s], _number(w)] for s, w in change.weights],
            "global_batch_size": change.batch_size,
            "seq_len": change.seq_len if has_tokens else None,
            "skip": change.skip or None,
        }
        for change in (stage.change for stage in timeline.stages)
    ]
    content = {
        "format": _FORMAT,
        "format_version": _FORMAT_VERSION,
        **vars(timeline.settings),
        "max_seq_len": timeline.settings.max_seq_len if has_tokens else None,
        "datasets": described,
        "stages": [{k: v for k, v in stage.items() if v is not None} for stage in stages],
    }
    text = json.dumps(content, indent=1)
    if exclusions:  # Each gets one line. With `indent`, every number would get its own.
        names = {stream.name: label for stream, label in reversed(labels.items())}
        lines = (_exclusion(each, names[each.dataset], opened[each.dataset]) for each in exclusions)
        text = (
            text.removesuffix("\n}") + ',\n "exclusions": [\n  ' + ",\n  ".join(lines) + "\n ]\n}"
        )
    storage.write(url, text.encode() + b"\n")


def _exclusion(exclusion: Exclusion, label: str, data: Stored) -> str:
    content = {"step": exclusion.step, "dataset": label, "numbers": exclusion.numbers.tolist()}
    has_tokens = data.manifest.kind == "tokens"
    return json.dumps(content | ({"cache": exclusion.cached(data)} if has_tokens else {}))


def _condition(where: Where | None) -> dict[str, Any]:
    return {"where": {"field": where.field, "value": json.loads(where.value)}} if where else {}


def _label(name: str, taken: Mapping[str, Any]) -> str:
    return f"{name} ({len(taken)})" if name in taken else name


def _number(weight: Fraction) -> float:
    return int(weight) if weight.denominator == 1 and weight < 2**53 else float(weight)


def _order_of(source: Source) -> dict[str, int | None]:
    return {
        "examples": source.count,
        "window": source.window if source.stream.row_bytes is None else None,
        "block_size": source.blocks.size if source.blocks else None,
        "mixed_blocks": source.blocks.mixed if source.blocks else None,
    }


def _relative(path: str, folder: str) -> str:
    """Returns a path relative to a folder, or unchanged if it is in another store or bucket."""
    (root, inside), (own_root, start) = (_split(each) for each in (path, storage.real_url(folder)))
    if root != own_root:
        return path
    relative = posixpath.relpath(inside, start)
    if relative.startswith("..") and not root:  # A link may lead to the same folder.
        relative = min(relative, posixpath.relpath(storage.real_url(path), start), key=len)
    return relative


def _split(url: str) -> tuple[str, str]:
    """Divides a URL into its store and the path within that store.

    >>> _split("s3://bucket/a/b"), _split("/a/b")
    (('s3://bucket', '/a/b'), ('', '/a/b'))
    """
    if storage.is_local(url):
        return "", url
    protocol, _, rest = url.partition("://")
    bucket, _, inside = rest.partition("/")
    return f"{protocol}://{bucket}", f"/{inside}"


def is_plan(url: str) -> bool:
    """Whether a path should be taken for a plan, rather than a dataset."""
    if url.lower().endswith(".json") and storage.base_name(url) != layout.MANIFEST:
        return (storage.info(url) or {}).get("type") != "directory"
    if has_manifest(url):
        return False
    is_file = (storage.info(url) or {}).get("type") == "file"
    return is_file and _FORMAT.encode() in storage.read(url, 0, 1 << 12)


def _content(url: str) -> dict[str, Any]:
    details = storage.info(url)
    if details is None or details["type"] != "file" or (details["size"] or 0) > _MAX_BYTES:
        problem = "is no plan" if details else "does not exist"
        raise InputError(f"{url} {problem}. Give a file that Plan.save wrote.")
    try:
        content = json.loads(storage.read(url))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{url} is no plan, or is damaged: {error}.") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise InputError(f"{url} is no plan. Give a file that Plan.save wrote.")
    return content


def read(url: str) -> Saved:
    content = _content(url)
    try:
        if (version := check_int("format_version", content["format_version"], 1)) > _FORMAT_VERSION:
            raise InputError(
                f"{url} has format version {version}, and this tfshards reads plans up to version "
                f"{_FORMAT_VERSION}. Upgrade tfshards."
            )
        return _from_json(content, storage.parent(storage.real_url(url)))
    except (KeyError, OptionError, RangeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{url} is damaged: {reason}. Mend it, or restore a copy.") from None


def _from_json(content: dict[str, Any], folder: str) -> Saved:
    _check_keys("it", content, _KEYS)
    check_choice("shuffle", content["shuffle"], SHUFFLES)
    has_length = content["max_seq_len"] is not None
    settings = Settings(
        check_int("seed", content["seed"], 0, 2**63 - 1),
        check_int("lanes", content["lanes"], 1, MAX_LANES),
        content["shuffle"],
        check_int("max_seq_len", content["max_seq_len"], 1, MAX_SEQ_LEN) if has_length else 1,
    )
    opened, streams = dict[str, Stored](), dict[str, Stream]()
    ends = dict[Entry, int]()  # The shard at which each entry's next part must begin.
    for label, about in _of_type("datasets", content["datasets"], dict).items():
        first = check_int("first_shard", _of_type(label, about, dict).get("first_shard", 0), 0)
        shards = range(first, first + check_int("shards", about["shards"], 1))
        data, copy = _open(about, folder, shards.stop), check_int("copy", about.get("copy", 0), 0)
        where = None
        if "where" in about:
            _check_keys("a condition", condition := about["where"], ("field", "value"))
            where = Where(condition["field"], json.dumps(condition["value"]))
        entry = Entry(data.path, copy, where)
        if first != ends.get(entry, 0) or shards.stop > len(data.manifest.shards):
            raise OptionError(f"the shards of {label} are not the next ones of {data.path}")
        datasets.check_token_options(data, has_length)
        opened[data.path], ends[entry] = data, shards.stop
        streams[label] = datasets.stream_of(data, copy, shards, where)
    timeline = Timeline(settings)
    for stage in _of_type("stages", content["stages"], list):
        change = _change(stage, streams, has_length, is_first=not timeline.stages)
        timeline = timeline.changed(change)
    if not timeline.stages:
        raise OptionError("it has no stages")
    taken = parts.shards_known(timeline).items()
    mixing.check_alike([opened[path].first_version_with(shards) for path, shards in taken])
    orders = {source.stream: _order_of(source) for source in timeline.sources}
    for label, stream in streams.items():
        for key, value in orders.get(stream, {}).items():
            if (recorded := content["datasets"][label][key]) != value:
                raise OptionError(f"the {key} of {label} is {recorded}, where it should be {value}")
    exclusions = []
    for each in _of_type("exclusions", content.get("exclusions", []), list):
        _check_keys("an exclusion", each, _EXCLUSION_KEYS)
        check_choice(
            "an exclusion's dataset", each["dataset"], [n for n in streams if streams[n] in orders]
        )
        step = check_int("step", each["step"], 0, MAX_STEPS)
        data = opened[streams[each["dataset"]].name]
        exclusions.append(Exclusion.of(step, data, each["numbers"], each.get("cache")))
    check_total(exclusions)
    return timeline, opened, tuple(exclusions)


def _open(about: dict[str, Any], folder: str, shards: int) -> Stored:
    """Opens a saved plan's dataset, by its relative path or else by its absolute one."""
    path, absolute = (_of_type(key, about[key], str) for key in ("path", "absolute_path"))
    if storage.is_local(path) and not path.startswith("/"):
        root, inside = _split(folder)
        path = root + posixpath.normpath(posixpath.join(inside, path))
    places = list(dict.fromkeys(map(storage.to_url, (path, absolute))))
    if len(places) == 2 and storage.real_url(places[0]) == storage.real_url(places[1]):
        del places[0]
    others = []
    for data in map(Stored, filter(find_manifest, places)):
        if datasets.content_digest(data.manifest, shards) == about["sha256"]:
            return data
        others.append(data)
    for data in others:
        datasets.check_content(data, about["sha256"], shards)
    raise DatasetError(
        f"A dataset of the plan is not at {', nor at '.join(places)}. Put it back, or write its "
        'new place as its "path" in the plan.'
    )


def _change(stage: Any, streams: dict[str, Stream], has_length: bool, is_first: bool) -> Change:
    _check_keys("a stage", stage, tuple(k for k in _STAGE_KEYS if has_length or k != "seq_len"))

    def number(key: str, high: int) -> int | None:
        return check_int(key, stage[key], 1, high) if is_first or key in stage else None

    if is_first and stage["step"] != 0:
        raise OptionError(f"its first stage is at step {stage['step']!r:.80}, and must be at 0")
    weights = None
    if is_first or "source" in stage:
        # The sources are a list, since their order matters and programs may sort an object's keys.
        given = [_weight(each, streams) for each in _of_type("source", stage["source"], list)]
        weights = tuple((stream, weight) for stream, weight in given if weight)
        check_int("the number of sources", len(weights), 1, MAX_SOURCES)
        if len(dict(given)) < len(given):
            raise OptionError("a stage names a source twice")
    return Change(
        check_int("step", stage["step"], 0, MAX_STEPS),
        weights,
        number("global_batch_size", MAX_LANES),
        number("seq_len", MAX_SEQ_LEN) if has_length else 1 if is_first else None,
        check_int("skip", stage.get("skip", 0), 0, MAX_STEPS),
    )


def _weight(pair: Any, streams: dict[str, Stream]) -> tuple[Stream, Fraction]:
    if len(_of_type("a source", pair, list)) != 2 or not isinstance(pair[0], str):
        raise OptionError(f"a source should be a name and a weight, and is {pair!r:.80}")
    label, weight = pair
    check_choice("a source", label, list(streams) if label not in streams else [label])
    if type(weight) not in (int, float) or not 0 <= weight < math.inf:
        raise OptionError(f"the weight of {label} is {weight!r}")
    return streams[label], Fraction(weight)


def _check_keys(name: str, content: Any, known: tuple[str, ...]) -> None:
    """Refuses unknown keys, since ignoring one might give another order than was meant."""
    for key in _of_type(name, content, dict):
        if key not in known:
            raise OptionError(f"{name} has the unknown key {key!r:.80}")


def _of_type(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise OptionError(f"{name} should be of type {kind.__name__}, and is {value!r:.80}")
    return value
