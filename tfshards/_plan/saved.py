"""A plan as a JSON file. `docs/format.md` describes it."""

import json
import posixpath
import sys
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from tfshards._base.errors import (
    DatasetError,
    InputError,
    OptionError,
    RangeError,
    StorageError,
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
from tfshards._plan import datasets, parts, replacing, snapshot
from tfshards._plan.exclusions import Exclusion, check_total
from tfshards._storage import storage

_FORMAT = "tfshards-plan"
# The highest version. A plan gets version 1 unless it has taken in growth.
_FORMAT_VERSION = 2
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
    "cache",
    "exclusions",
)
_EXCLUSION_KEYS = ("step", "dataset", "numbers", "cache")
_STAGE_KEYS = ("step", "source", "global_batch_size", "seq_len", "skip")


Saved = tuple[Timeline, dict[str, Stored], tuple[Exclusion, ...]]


def write(url: str, plan: Saved, overwrite: bool) -> None:
    folder = storage.parent(url)
    text = _text(plan, folder).encode()
    if (found := storage.info(url)) and (found["type"] != "file" or found["size"]):
        try:
            content = _content(url)
        except InputError:
            raise OptionError(f"{url} exists, and is no plan. Choose another name.") from None
        if content == json.loads(text):
            return
        if not overwrite and (lost := _lost(url, plan)):
            raise OptionError(
                f"{url} holds {lost}. To go on with that run, use tfshards.Plan.load, and add "
                "any changes to the result. Otherwise choose another name, or pass overwrite=True."
            )
    storage.make_folder(folder)
    storage.write(url, text)


def _lost(url: str, plan: Saved) -> str | None:
    """Says what the file has that would be lost if a plan replaced it."""
    timeline, opened, exclusions = plan
    try:
        old, _, old_exclusions = read(url, opened.values())
    except (DatasetError, InputError, StorageError) as error:
        return f"a plan that this one does not extend ({str(error).partition('. ')[0]})"
    lost = replacing.lost_change(old, timeline)
    lost = lost or replacing.lost_exclusion(old_exclusions, exclusions)
    return lost and f"a plan with {lost}"


def _text(plan: Saved, folder: str) -> str:
    timeline, opened, exclusions = plan
    has_tokens = timeline.sources[0].stream.row_bytes is None
    last_parts = {each[-1] for each in parts.parts_of(timeline).values()}
    labels, described = dict[Stream, str](), dict[str, Any]()
    for source in timeline.sources:
        data, shards = opened[source.stream.name], source.stream.shards
        path, is_last = without_secrets(data.path), source.stream in last_parts
        label = labels[source.stream] = _label(storage.base_name(path), described)
        described[label] = {
            "path": without_secrets(_relative(data.path, folder)),
            "absolute_path": path,
            **({"sha256": datasets.content_digest(data.manifest, shards.stop)} if is_last else {}),
            **({"copy": source.stream.copy} if source.stream.copy else {}),
            **_condition(source.stream.entry.where),
            **({"first_shard": shards.start} if shards.start else {}),
            "shards": len(shards),
            **_order_of(source),
        }
    stages = [
        {
            "step": change.step,
            "source": change.weights and [_source(*each, labels) for each in change.weights],
            "global_batch_size": change.batch_size,
            "seq_len": change.seq_len if has_tokens else None,
            "skip": change.skip or None,
        }
        for change in (stage.change for stage in timeline.stages)
    ]
    has_growth = len(last_parts) < len(labels)
    content = {
        "format": _FORMAT,
        "format_version": 2 if has_growth else 1,
        **vars(timeline.settings),
        "max_seq_len": timeline.settings.max_seq_len if has_tokens else None,
        "datasets": described,
        "stages": [{k: v for k, v in stage.items() if v is not None} for stage in stages],
    }
    if has_growth:
        content["cache"] = snapshot.encode(timeline.stages[-1], labels, _order_key(content))
    text = json.dumps(content, indent=1)
    if exclusions:  # Each gets one line. With `indent`, every number would get its own.
        names = {stream.name: label for stream, label in reversed(labels.items())}
        lines = (_exclusion(each, names[each.dataset], opened[each.dataset]) for each in exclusions)
        text = (
            text.removesuffix("\n}") + ',\n "exclusions": [\n  ' + ",\n  ".join(lines) + "\n ]\n}"
        )
    return text + "\n"


def _source(own: tuple[Stream, ...], weight: Fraction, labels: Mapping[Stream, str]) -> list[Any]:
    return [labels[own[0]], _number(weight), *([len(own)] if own[1:] else [])]


def _order_key(content: dict[str, Any]) -> bytes:
    """Returns all that decides a plan's order. The datasets' paths do not."""
    described = {
        label: about | {"path": None, "absolute_path": None}
        for label, about in content["datasets"].items()
    }
    unrelated = {"exclusions": None, "cache": None}
    return json.dumps(content | unrelated | {"datasets": described}, sort_keys=True).encode()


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


def read(url: str, known: Iterable[Stored] = ()) -> Saved:
    """Reads a plan, and opens those of its datasets that are not among the `known` ones."""
    content = _content(url)
    try:
        if (version := check_int("format_version", content["format_version"], 1)) > _FORMAT_VERSION:
            raise InputError(
                f"{url} has format version {version}, and this tfshards reads plans up to version "
                f"{_FORMAT_VERSION}. Upgrade tfshards."
            )
        by_place = {without_secrets(data.real_path): data for data in known}
        return _from_json(content, storage.parent(storage.real_url(url)), by_place)
    except (KeyError, OptionError, RangeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{url} is damaged: {reason}. Mend it, or restore a copy.") from None


def _from_json(content: dict[str, Any], folder: str, known: Mapping[str, Stored]) -> Saved:
    _check_keys("it", content, _KEYS)
    check_choice("shuffle", content["shuffle"], SHUFFLES)
    has_length = content["max_seq_len"] is not None
    settings = Settings(
        check_int("seed", content["seed"], 0, 2**63 - 1),
        check_int("lanes", content["lanes"], 1, MAX_LANES),
        content["shuffle"],
        check_int("max_seq_len", content["max_seq_len"], 1, MAX_SEQ_LEN) if has_length else 1,
    )
    opened, streams = _datasets(_of_type("datasets", content["datasets"], dict), folder, known)
    for data in opened.values():
        datasets.check_token_options(data, has_length)
    timeline, by_entry = Timeline(settings), dict[Entry, list[Stream]]()
    for stream in streams.values():
        by_entry.setdefault(stream.entry, []).append(stream)
    for stage in _of_type("stages", content["stages"], list):
        change = _change(stage, streams, by_entry, has_length, is_first=not timeline.stages)
        timeline = timeline.including(change)
    if not timeline.stages:
        raise OptionError("it has no stages")
    snapshot.restore(timeline.stages[-1], content.get("cache"), streams, _order_key(content))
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


def _datasets(
    described: dict[str, Any], folder: str, known: Mapping[str, Stored]
) -> tuple[dict[str, Stored], dict[str, Stream]]:
    """Returns a saved plan's datasets by path, and their parts by label, in the order of shards."""
    shards, places = dict[str, range](), dict[str, tuple[str, str]]()
    for label, about in described.items():
        first = check_int("first_shard", _of_type(label, about, dict).get("first_shard", 0), 0)
        shards[label] = range(first, first + check_int("shards", about["shards"], 1))
        path, absolute = (_of_type(key, about[key], str) for key in ("path", "absolute_path"))
        places[label] = path, absolute
    labels = sorted(described, key=lambda label: shards[label].start)
    # Each dataset is opened once. The digest of its last part covers the earlier ones too.
    last = dict[tuple[str, str], str]()
    for label, place in places.items():
        last[place] = max(last.get(place, label), label, key=lambda each: shards[each].stop)
    found = {
        place: _open(*place, folder, described[label]["sha256"], shards[label].stop, known)
        for place, label in last.items()
    }
    streams, ends = dict[str, Stream](), dict[Entry, int]()
    for label in labels:
        about, data, where = described[label], found[places[label]], None
        if "where" in about:
            _check_keys("a condition", condition := about["where"], ("field", "value"))
            where = Where(condition["field"], json.dumps(condition["value"]))
        entry, own = (
            Entry(data.path, check_int("copy", about.get("copy", 0), 0), where),
            shards[label],
        )
        if own.start != ends.get(entry, 0) or own.stop > len(data.manifest.shards):
            raise OptionError(f"the shards of {label} are not the next ones of {data.path}")
        ends[entry], streams[label] = own.stop, datasets.stream_of(data, entry.copy, own, where)
    return {data.path: data for data in found.values()}, streams


def _open(
    path: str, absolute: str, folder: str, digest: str, shards: int, known: Mapping[str, Stored]
) -> Stored:
    """Opens a saved plan's dataset, by its relative path or else by its absolute one."""
    if storage.is_local(path) and not path.startswith("/"):
        root, inside = _split(folder)
        path = root + posixpath.normpath(posixpath.join(inside, path))
    places = list(dict.fromkeys(map(storage.to_url, (path, absolute))))
    if len(places) == 2 and storage.real_url(places[0]) == storage.real_url(places[1]):
        del places[0]
    others = []
    for place in places:
        if data := known.get(without_secrets(storage.real_url(place))) or _dataset_at(place):
            if datasets.content_digest(data.manifest, shards) == digest:
                return data
            others.append(data)
    for data in others:
        datasets.check_content(data, digest, shards)
    raise DatasetError(
        f"A dataset of the plan is not at {', nor at '.join(places)}. Put it back, or write its "
        'new place as its "path" in the plan.'
    )


def _dataset_at(url: str) -> Stored | None:
    try:
        return Stored(url) if find_manifest(url) else None
    except StorageError as error:
        if storage.is_local(url):
            raise
        raise type(error)(
            f"{error} A saved plan holds no credentials. If its datasets need any, give them "
            "through fsspec's configuration."
        ) from error.__cause__


def _change(
    stage: Any,
    streams: dict[str, Stream],
    by_entry: dict[Entry, list[Stream]],
    has_length: bool,
    is_first: bool,
) -> Change:
    _check_keys("a stage", stage, tuple(k for k in _STAGE_KEYS if has_length or k != "seq_len"))

    def number(key: str, high: int) -> int | None:
        return check_int(key, stage[key], 1, high) if is_first or key in stage else None

    if is_first and stage["step"] != 0:
        raise OptionError(f"its first stage is at step {stage['step']!r:.80}, and must be at 0")
    weights = None
    if is_first or "source" in stage:
        # The sources are a list, since their order matters and programs may sort an object's keys.
        given = [_weight(e, streams, by_entry) for e in _of_type("source", stage["source"], list)]
        named = [id(part) for own, _ in given for part in own]
        if len(set(named)) < len(named):
            raise OptionError("a stage names a source twice")
        weights = parts.joined(tuple((own, weight) for own, weight in given if weight), by_entry)
        check_int("the number of sources", len(weights), 1, MAX_SOURCES)
    return Change(
        check_int("step", stage["step"], 0, MAX_STEPS),
        weights,
        number("global_batch_size", MAX_LANES),
        number("seq_len", MAX_SEQ_LEN) if has_length else 1 if is_first else None,
        check_int("skip", stage.get("skip", 0), 0, MAX_STEPS),
    )


def _weight(
    source: Any, streams: dict[str, Stream], by_entry: dict[Entry, list[Stream]]
) -> tuple[tuple[Stream, ...], Fraction]:
    if len(_of_type("a source", source, list)) not in (2, 3) or not isinstance(source[0], str):
        raise OptionError(f"a source should be a name and a weight, and is {source!r:.80}")
    label, weight, *count = source
    check_choice("a source", label, list(streams) if label not in streams else [label])
    if type(weight) not in (int, float) or not 0 <= weight <= sys.float_info.max:
        raise OptionError(f"the weight of {label} is {weight!r}")
    if not count:
        return (streams[label],), Fraction(weight)
    own = by_entry[streams[label].entry]
    return tuple(own[: check_int(f"the parts of {label}", count[0], 1, len(own))]), Fraction(weight)


def _check_keys(name: str, content: Any, known: tuple[str, ...]) -> None:
    """Refuses unknown keys, since ignoring one might give another order than was meant."""
    for key in _of_type(name, content, dict):
        if key not in known:
            raise OptionError(f"{name} has the unknown key {key!r:.80}")


def _of_type(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise OptionError(f"{name} should be of type {kind.__name__}, and is {value!r:.80}")
    return value
