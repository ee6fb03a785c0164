"""Token files as a source of tokens, with documents from their index or from an EOS id."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import InputError
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Reads, Task, task_rows
from tfshards._flow.tokens import Tokens
from tfshards._format import layout
from tfshards._format.marks import TARGET
from tfshards._format.origins import Origins
from tfshards._inputs import braces
from tfshards._inputs.files import (
    InputFile,
    Inputs,
    as_list,
    existing_files,
    find_files,
    find_groups,
)
from tfshards._inputs.probing import is_known_to_exist, optional
from tfshards._inputs.skipped import Skipped
from tfshards._sources.arrays.files import ArrayFile
from tfshards._sources.tokens import exports, masks
from tfshards._sources.tokens.formats import PIECE, SIDECAR_SUFFIXES, SUFFIXES
from tfshards._sources.tokens.ids import Ids, Mask, Pieces, TokenFile, read_ids
from tfshards._storage import storage

_BATCH_TOKENS = 1 << 20


class _Work(NamedTuple):
    ids: Ids
    start: int
    stop: int
    # The document starts that are known without reading the ids, counted from the file's start.
    starts: np.ndarray
    eos_id: int | None  # The id that divides documents, or None if it is not used for that.
    eos_leads: bool
    origins: Origins | None  # The origins of each document in `starts`.
    marks: tuple[tuple[int, ArrayFile], ...]
    masks: tuple[Mask, ...]


def find_token_files(
    inputs: Inputs, out_dir: str, skipped: Skipped, split: str | None
) -> dict[tuple[InputFile, ...], list[InputFile]]:
    """Returns each token file, with its masks. It is one file, or the pieces that it was cut into.

    A user may also name a token file by its index, its mask or its Megatron prefix. It is read
    once, even if a shell's wildcard names several of those.
    """
    files: list[tuple[InputFile, ...]] = []
    urls = [url for path in as_list(inputs) for url in _with_endings(path)]
    suffixes = (*SUFFIXES, *SIDECAR_SUFFIXES)
    for _, found, _ in find_groups(urls, skipped, out_dir=out_dir, suffixes=suffixes, split=split):
        arrays = (exports.ids_of(f) for f in found if storage.base_name(f.name) != layout.EXPORT)
        files += _with_their_sidecars_left_out({file.url: file for file in arrays}, skipped)
    neighbours = masks.Neighbours([group[0] for group in files])
    by_url: dict[str, tuple[InputFile, ...]] = {}
    for first, *pieces in files:
        by_url |= {file.url: (file, *pieces) for file in neighbours.ids_of(first)}
    if not (files := list(by_url.values())):
        raise InputError(f"{layout.EXPORT} holds no ids. Name the folder that it lies in.")
    exports.check_no_rows([group[0] for group in files])
    others = [group[0].name for group in files if neighbours.is_about_ids(group[0])]
    skipped.add("other_files", len(others), next(iter(others), None))
    return {group: neighbours.masks_of(group[0]) for group in files if group[0].name not in others}


def _with_endings(path: storage.PathLike) -> list[storage.PathLike]:
    """Completes a Megatron prefix, or each of those that its braces stand for."""
    urls = braces.expanded(path)
    if urls[1:] and _with_ending(urls[0]) == urls[0]:
        return [path]
    return list(map(_with_ending, urls))


def _with_ending(url: str) -> str:
    return next((url + end for end in ("", ".idx", ".bin") if is_known_to_exist(url + end)), url)


def _with_their_sidecars_left_out(
    listed: dict[str, InputFile], skipped: Skipped
) -> Iterable[tuple[InputFile, ...]]:
    wanted: dict[str, tuple[InputFile, ...]] = {}
    pieces_of = functools.cache(_pieces_of)
    for url in listed:
        side = next((each for each in SIDECAR_SUFFIXES if url.endswith(each)), None)
        main = url.removesuffix(side) + SIDECAR_SUFFIXES[side] if side else url
        if side is None and (match := PIECE.fullmatch(url)) and (own := pieces_of(match[1])):
            # The index describes all the pieces together. If only some are named, they are read as
            # ids with no index.
            is_whole = len(own) >= int(match[3]) and all(each.url in listed for each in own)
            if f"{match[1]}.bin" in listed:
                skipped.add("pieces_of_a_joined_file")
                continue
            if is_whole or f"{match[1]}.idx" in listed:
                wanted[f"{match[1]}.bin"] = own
                continue
        if main in listed:
            wanted[main] = (listed[main],)
        elif side == ".ds.metadata" and len(listed) > 1 and _is_total(main, listed):
            skipped.add("other_files")
        elif side == ".idx" and not is_known_to_exist(main) and (own := pieces_of(url[:-4])):
            wanted[main] = own
        else:
            wanted[main] = (find_files(main, skipped)[0],)
    return wanted.values()


def _is_total(main: str, listed: dict[str, InputFile]) -> bool:
    """Whether `main` is only the name under which datatrove's merger records its total.

    The merger writes `000_NAME.ds` and so on, and a `NAME.ds.metadata` that has no `NAME.ds`.
    """
    return storage.join(storage.parent(main), f"000_{storage.base_name(main)}") in listed


def _pieces_of(prefix: str) -> tuple[InputFile, ...]:
    """Returns the pieces that share the index `PREFIX.idx`, in order, if there are several.

    Pythia's `document.bin`, for example, comes as `document-00000-of-00020.bin` and so on.
    """
    if not optional(storage.info, f"{prefix}.idx"):
        return ()
    urls = [storage.join(storage.parent(prefix), n) for n in storage.sizes(storage.parent(prefix))]
    own = {int(m[2]): m[0] for m in map(PIECE.fullmatch, urls) if m and m[1] == prefix}
    return tuple(existing_files([own[number] for number in sorted(own)])) if len(own) > 1 else ()


def pack_length(files: Sequence[TokenFile]) -> int | None:
    """Returns the length of the packs, if the files hold any. They must stay whole."""
    by_length = {file.pack_length: file.ids for file in files}
    if len(by_length) > 1:
        first, second, *_ = by_length.values()
        raise InputError(
            f"{first} and {second} are not both packs of one length. Import each by itself."
        )
    return files[0].pack_length


def check_index(file: TokenFile, skipped: Skipped) -> None:
    """Goes through an index before anything is written, and counts its empty documents."""
    if file.starts is None:
        return
    last, index = None, file.sidecars[-1].url if file.sidecars else file.ids
    for chunk in filter(len, file.starts()):
        lengths = np.diff(chunk) if last is None else np.diff(chunk, prepend=last)
        if (last is None and chunk[0]) or (lengths < 0).any():
            raise InputError(f"{index} is damaged: its documents are out of order.")
        skipped.add("empty_documents", int((lengths == 0).sum()))
        last = int(chunk[-1])
    if (last or 0) != file.ids.rows:
        raise InputError(
            f"{index} ends at token {last or 0:,}, but {file.ids} has {file.ids.rows:,} tokens of "
            f"{file.ids.dtype}. One of them is cut short, or the dtype is another."
        )


def tasks_of(files: Sequence[TokenFile], eos_id: int | None, total: int) -> Iterator[Task]:
    is_open = False  # Whether the previous file's last document continues into this file.
    for file in filter(lambda file: file.ids.rows, files):
        ids, by_eos = file.ids, file.starts is None and eos_id is not None
        own_start = np.zeros(0 if by_eos and is_open else 1, np.int64)
        chunks = file.starts() if file.starts else iter([own_start])
        urls = [each.url for each in ids.files] if isinstance(ids, Pieces) else [ids.url]
        urls += [side.url for side in file.sidecars]
        pending, step = np.zeros(0, np.int64), task_rows(ids.dtype.itemsize, total)
        listed, known = file.origins() if file.origins else None, Origins.unknown(0)
        for start in range(0, ids.rows, step):
            stop = min(start + step, ids.rows)
            while not len(pending) or pending[-1] < stop:
                if (chunk := next(chunks, None)) is None:
                    break
                pending = np.append(pending, chunk)
            mine, pending = np.split(pending, [np.searchsorted(pending, stop)])
            origins = None
            if listed:
                while known.size < len(mine):
                    known = Origins.joined([known, next(listed)])
                origins, known = known.between(0, len(mine)), known.between(len(mine), known.size)
            divider = eos_id if by_eos else None
            work = _Work(
                ids, start, stop, mine, divider, file.eos_leads, origins, file.marks, file.masks
            )
            reads = Reads(urls, str((start, stop, is_open)))
            yield Task(f"{ids}, from token {start:,}", work, stop - start, reads=reads)
        last = next(read_ids(ids, ids.rows - 1, ids.rows, 1))[0]
        is_open = by_eos and (file.eos_leads or last != eos_id)


def read_task(max_id: int, work: _Work, _: Skipped) -> Iterator[Batch[Tokens]]:
    position, follows_eos = work.start, False
    if work.start and work.eos_id is not None:
        follows_eos = next(read_ids(work.ids, work.start - 1, work.start, 1))[0] == work.eos_id
    arrays = [work.ids, *(flags for _, flags in work.marks), *(m.values for m in work.masks)]
    batches = (read_ids(array, work.start, work.stop, _BATCH_TOKENS) for array in arrays)
    for ids, *all_flags in zip(*batches, strict=True):
        if ids.min() < 0 or ids.max() > max_id:
            place = int(((ids < 0) | (ids.astype(np.float64) > max_id)).argmax())
            raise InputError(
                f"{work.ids}: token {position + place:,} is {ids[place]}, and ids run from 0 to "
                f"{max_id:,}. Check --dtype and --tokenizer."
            )
        first, after = np.searchsorted(work.starts, [position, position + len(ids)])
        starts = work.starts[first:after] - position
        if work.eos_id is not None:
            is_eos = ids == work.eos_id
            begins = is_eos if work.eos_leads else np.append(follows_eos, is_eos[:-1])
            starts, follows_eos = np.append(starts, np.flatnonzero(begins)), is_eos[-1]
        # Of the documents that start at one place, all but the last are empty.
        is_last = np.diff(starts, append=-1) != 0
        origins = work.origins and work.origins.between(first, after).only(is_last)
        marks = np.zeros(len(ids), np.uint8)
        for (mark, _array), flags in zip(work.marks, all_flags, strict=False):
            marks[flags != 0] = mark
        if work.masks:
            pairs = zip(work.masks, all_flags[len(work.marks) :], strict=True)
            marks[np.all([masks.targets(*pair, ids, position) for pair in pairs], axis=0)] = TARGET
        starts = np.unique(starts)
        origins = origins or Origins.unknown(len(starts))
        yield Batch(Tokens(ids, starts, marks if all_flags else None), origins)
        position += len(ids)
