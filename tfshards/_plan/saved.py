"""A plan as a JSON file. `docs/format.md` describes it."""

import json
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import msgspec

from tfshards._base.choices import ShuffleName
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
from tfshards._format import layout, references
from tfshards._format.choice import Choice, Draws
from tfshards._format.manifest import has_manifest
from tfshards._format.stored import Stored
from tfshards._format.where import Where
from tfshards._order.blocks import Entry, Stream
from tfshards._order.shares import MAX_SOURCES
from tfshards._order.shuffle import Source
from tfshards._order.timeline import Change, Settings, Timeline, Weights
from tfshards._plan import datasets, leftovers, parts, replacing, shapes, snapshot
from tfshards._plan.exclusions import Exclusion, check_total
from tfshards._plan.postponing import postponed
from tfshards._storage import storage

_FORMAT = "tfshards-plan"
# The highest version. A plan gets the lowest one that has what it uses.
_FORMAT_VERSION = 3
_MAX_BYTES = 1 << 29

Saved = tuple[Timeline, dict[str, Stored], tuple[Exclusion, ...], tuple[shapes.LeftoverStep, ...]]


def write(url: str, plan: Saved, overwrite: bool) -> bool:
    """Writes a plan, and returns whether the file already held it, or one that it extends."""
    folder, extends_file = storage.parent(url), False
    text = _text(plan, folder).encode()
    if (found := storage.info(url)) and (found["type"] != "file" or found["size"]):
        try:
            content = _content(url)
        except InputError:
            raise OptionError(f"{url} exists, and is no plan. Choose another name.") from None
        if content == json.loads(text):
            return True
        if (lost := _what_is_lost(url, plan)) and not overwrite:
            raise OptionError(
                f"{url} holds {lost}. To go on with that run, use tfshards.Plan.load, and add "
                "any changes to the result. Otherwise choose another name, or pass overwrite=True."
            )
        extends_file = not lost
    storage.make_folder(folder)
    storage.write(url, text)
    return extends_file


def _what_is_lost(url: str, plan: Saved) -> str | None:
    """Says what the file has that would be lost if a plan replaced it."""
    timeline, opened, exclusions, left = plan
    try:
        old, _, old_exclusions, old_left = read(url, opened.values())
    except (DatasetError, InputError, StorageError) as error:
        return f"a plan that this one does not extend ({str(error).partition('. ')[0]})"
    lost = replacing.lost_change(old, timeline)
    lost = lost or replacing.lost_exclusion(old_exclusions, exclusions)
    lost = lost or replacing.lost_leftovers(old_left, left)
    return lost and f"a plan with {lost}"


def _text(plan: Saved, folder: str) -> str:
    timeline, opened, exclusions, left = plan
    settings, has_tokens = timeline.settings, timeline.sources[0].stream.row_bytes is None
    last_parts = {each[-1] for each in parts.parts_of(timeline).values()}
    labels, described = dict[Stream, str](), dict[str, shapes.Part]()
    for source in timeline.sources:
        stream, data = source.stream, opened[source.stream.name]
        path, where, shards = without_secrets(data.path), stream.entry.where, stream.shards
        labels[stream] = _new_label(storage.base_name(path), described)
        described[labels[stream]] = part = shapes.Part(
            path=references.relative_path(data.path, folder),
            absolute_path=path,
            copy=stream.copy,
            first_shard=shards.start,
            shards=len(shards),
            **_shuffle_sizes(source),
        )
        if isinstance(where, Choice):
            part.selection = shapes.Selection(where.description, where.to_bytes(), where.draws)
        elif where:
            part.where = shapes.Condition(where.field, json.loads(where.value))
        if stream in last_parts:
            part.sha256 = references.content_digest(data.manifest, shards.stop)
    stages = [
        shapes.Stage(
            change.step,
            [_source(*each, labels) for each in change.weights] if change.weights else None,
            change.batch_size,
            change.seq_len if has_tokens else None,
            change.skip,
        )
        for change in (stage.change for stage in timeline.stages)
    ]
    has_growth = len(last_parts) < len(labels)
    version = 2 if has_growth or any(part.selection for part in described.values()) else 1
    header = {"format": _FORMAT, "format_version": version, **vars(settings)}
    header["max_seq_len"] = settings.max_seq_len if has_tokens else None
    if settings.group_by_length or left:
        header["format_version"] = 3
    if not settings.group_by_length:
        del header["group_by_length"]
    content = header | msgspec.to_builtins({"datasets": described, "stages": stages})
    if has_growth:
        content["cache"] = snapshot.encode(timeline.stages[-1], labels, _order_key(content))
    if left:
        content["leftovers"] = msgspec.to_builtins(left)
    text = json.dumps(content, indent=1)
    if exclusions:  # Each gets one line. With `indent`, every number would get its own.
        names = {stream.name: label for stream, label in reversed(labels.items())}
        lines = (_exclusion(each, names[each.dataset], opened[each.dataset]) for each in exclusions)
        listed = ",\n  ".join(lines)
        text = text.removesuffix("\n}") + f',\n "exclusions": [\n  {listed}\n ]\n}}'
    return text + "\n"


def _source(own: tuple[Stream, ...], weight: Fraction, labels: Mapping[Stream, str]) -> Any:
    """Returns a `shapes.Weight` as a list, in which a count of 1 is left out."""
    number = int(weight) if weight.denominator == 1 and weight < 2**53 else float(weight)
    return [labels[own[0]], number, len(own)] if len(own) > 1 else [labels[own[0]], number]


def _order_key(content: dict[str, Any]) -> bytes:
    """Returns all that decides a plan's order. The datasets' paths do not."""
    described = {
        label: about | {"path": None, "absolute_path": None}
        for label, about in content["datasets"].items()
    }
    unrelated = {"exclusions": None, "cache": None}
    kept = {key: value for key, value in content.items() if key != "leftovers"}
    return json.dumps(kept | unrelated | {"datasets": described}, sort_keys=True).encode()


def _exclusion(exclusion: Exclusion, label: str, data: Stored) -> str:
    cache = exclusion.cached(data) if data.manifest.kind == "tokens" else None
    written = shapes.Exclusion(exclusion.step, label, exclusion.numbers.tolist(), cache)
    return json.dumps(written, default=msgspec.to_builtins)


def _new_label(name: str, taken: Mapping[str, Any]) -> str:
    label = name
    while label in taken:
        label = f"{label} ({len(taken)})"
    return label


def _shuffle_sizes(source: Source) -> dict[str, Any]:
    return {
        "examples": source.count,
        "window": source.window if source.stream.row_bytes is None else None,
        "block_size": source.blocks.size if source.blocks else None,
        "mixed_blocks": source.blocks.mixed if source.blocks else None,
    }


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
    if type(version := content.get("format_version")) is int and version > _FORMAT_VERSION:
        raise InputError(
            f"{url} has format version {version}, and this tfshards reads plans up to version "
            f"{_FORMAT_VERSION}. Upgrade tfshards."
        )
    by_place = {without_secrets(data.real_path): data for data in known}
    try:
        return _from_json(content, storage.parent(storage.real_url(url)), by_place)
    except (msgspec.ValidationError, UnicodeError, OptionError, RangeError) as error:
        reason = str(error).rstrip(".")
        raise InputError(f"{url} is damaged: {reason}. Mend it, or restore a copy.") from None


def _from_json(content: dict[str, Any], folder: str, known: Mapping[str, Stored]) -> Saved:
    plan = msgspec.convert(content, shapes.Plan)
    check_choice("shuffle", plan.shuffle, ShuffleName)
    opened, streams = _datasets(plan.datasets, folder, known)
    for data in opened.values():
        datasets.check_token_options(data, plan.max_seq_len is not None)
    timeline = _timeline(plan, streams)
    snapshot.restore(timeline.stages[-1], plan.cache, streams, _order_key(content))
    if moves := postponed(timeline)[1]:
        raise OptionError(f"the source changes at step {min(moves):,}, which is inside a group")
    sizes = {source.stream: _shuffle_sizes(source) for source in timeline.sources}
    used = [label for label, stream in streams.items() if stream in sizes]
    for label in used:
        for key, value in sizes[streams[label]].items():
            if (recorded := getattr(plan.datasets[label], key)) != value:
                raise OptionError(f"the {key} of {label} is {recorded}, where it should be {value}")
    exclusions = []
    for each in plan.exclusions:
        check_choice("an exclusion's dataset", each.dataset, used)
        data = opened[streams[each.dataset].name]
        exclusions.append(Exclusion.of(each.step, data, each.numbers, each.cache))
    check_total(exclusions)
    leftovers.check(timeline, plan.leftovers)
    return timeline, opened, tuple(exclusions), plan.leftovers


def _datasets(
    described: dict[str, shapes.Part], folder: str, known: Mapping[str, Stored]
) -> tuple[dict[str, Stored], dict[str, Stream]]:
    """Returns a saved plan's datasets by path, and their parts by label, in the order of shards."""
    # Each dataset is opened once. The digest of its last part covers the earlier ones too.
    last = dict[tuple[str, str], shapes.Part]()
    for part in described.values():
        if part.place not in last or part.stop > last[part.place].stop:
            last[part.place] = part
    found = {place: _open(part, folder, known) for place, part in last.items()}
    streams, ends = dict[str, Stream](), dict[Entry, int]()
    for label, part in sorted(described.items(), key=lambda each: each[1].first_shard):
        data = found[part.place]
        where = _selection(label, part, data)
        entry, shards = Entry(data.path, part.copy, where), range(part.first_shard, part.stop)
        if shards.start != ends.get(entry, 0) or shards.stop > len(data.manifest.shards):
            raise OptionError(f"the shards of {label} are not the next ones of {data.path}")
        ends[entry] = shards.stop
        streams[label] = datasets.stream_of(data, part.copy, shards, where)
    return {data.path: data for data in found.values()}, streams


def _selection(label: str, part: shapes.Part, data: Stored) -> Where | Choice | None:
    if not (saved := part.selection):
        return Where(part.where.field, json.dumps(part.where.value)) if part.where else None
    data = data.first_version_with(part.stop)
    try:
        return Choice.from_bytes(saved.members, data, saved.description, Draws(*saved.draws))
    except ValueError as error:
        raise OptionError(f"the selection of {label} cannot be read: {error}") from None


def _open(last: shapes.Part, folder: str, known: Mapping[str, Stored]) -> Stored:
    """Opens the dataset that has this last part, by its relative path or else its absolute one."""
    (path, absolute), digest, shards = last.place, last.sha256, last.stop
    if digest is None:
        raise OptionError(f'the parts of {absolute} differ in "path", or the last has no "sha256"')
    same = [e for e in known.values() if references.content_digest(e.manifest, shards) == digest]
    if len(same) == 1:  # It may have moved, as to another machine's own disk.
        return same[0]
    places, others = references.places_of(path, absolute, folder), []
    for data in references.datasets_at(places, known):
        if references.content_digest(data.manifest, shards) == digest:
            return data
        others.append(data)
    for data in others:
        datasets.check_content(data, digest, shards)
    raise DatasetError(
        f"A dataset of the plan is not at {', nor at '.join(places)}. Put it back, or write its "
        'new place as its "path" in the plan, for each of its parts.'
    )


def _timeline(plan: shapes.Plan, streams: dict[str, Stream]) -> Timeline:
    first = plan.stages[0]
    if plan.max_seq_len is None:
        if any(stage.seq_len for stage in plan.stages):
            raise OptionError("a stage has a seq_len, and the plan has no max_seq_len")
        first.seq_len = 1
    if first.step or None in (first.source, first.global_batch_size, first.seq_len):
        raise OptionError("its first stage must be at step 0, and set the source and the sizes")
    length = plan.max_seq_len or 1
    timeline = Timeline(Settings(plan.seed, plan.lanes, plan.shuffle, length, plan.group_by_length))
    # Each part, followed by those that were appended after it.
    onward, latest = dict[str, tuple[Stream, ...]](), dict[Entry, tuple[Stream, ...]]()
    for label, stream in reversed(streams.items()):
        onward[label] = latest[stream.entry] = (stream, *latest.get(stream.entry, ()))
    for stage in plan.stages:
        weights = None if stage.source is None else _weights(stage.source, onward)
        change = Change(stage.step, weights, stage.global_batch_size, stage.seq_len, stage.skip)
        timeline = timeline.including(change)
    return timeline


def _weights(source: list[shapes.Weight], onward: dict[str, tuple[Stream, ...]]) -> Weights:
    given = []
    for each in source:
        if each.label not in onward:
            check_choice("a source", each.label, list(reversed(onward)))
        count = check_int(f"the parts of {each.label}", each.parts, 1, len(onward[each.label]))
        given.append((onward[each.label][:count], Fraction(each.weight)))
    named = [id(part) for own, _ in given for part in own]
    if len(set(named)) < len(named):
        raise OptionError("a stage names a source twice")
    weights = parts.merged(tuple((own, weight) for own, weight in given if weight))
    check_int("the number of sources", len(weights), 1, MAX_SOURCES)
    return weights
