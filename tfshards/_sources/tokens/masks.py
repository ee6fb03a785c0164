"""The loss masks that other projects keep beside their token files.

A mask is known by its name, which differs from the token file's only in the words that say what
each holds: `labels_mask_part_0.npy` belongs to `token_ids_part_0.npy`.
"""

import collections
import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tfshards._base.errors import InputError
from tfshards._format.token_columns import IGNORED_LABEL
from tfshards._inputs.files import InputFile
from tfshards._sources.arrays import files as arrays
from tfshards._sources.arrays.files import ArrayFile
from tfshards._sources.tokens import megatron
from tfshards._sources.tokens.ids import Ids, Mask, TokenFile, beside
from tfshards._storage import storage

_FLAGS, _LABELS = {"mask", "masks"}, {"label", "labels"}
_ID_ENDINGS = {"bin", "npy", "ds"}
_MASK_ENDINGS = {*_ID_ENDINGS, "loss", "mask", "npz", "pt", "safetensors"}
_ROLES = {*_FLAGS, *_LABELS, *_MASK_ENDINGS, "attention", "assistant", "completion"}
_ROLES |= {"input", "id", "ids", "token", "tokens", "text", "part"}
# The words of other arrays that go with ids, as in `token_type_ids.npy`.
_ABOUT_IDS = {"type", "position", "positions", "segment", "offsets", "lengths"}
# What to try where a folder cannot be listed: a part of a token file's name, and that of its mask.
_USUAL_NAMES = [
    (".ds", ".ds.loss"),
    ("token_ids", "labels_mask"),
    ("input_ids", "label_mask"),
    ("input_ids", "labels"),
    ("_document", "_label_document"),
    ("_text_document", "_label_document"),
    ("_text_document", "_loss_mask_document"),
]
_REMEDY = "To import the ids without it, move it to another folder."


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower()) or [""]


def _is_mask(name: str) -> bool:
    words = _words(name)
    says_so = words[-1] == "loss" or not (_FLAGS | _LABELS).isdisjoint(words)
    return says_so and words[-1] in _MASK_ENDINGS


def _subject(name: str) -> tuple[str, ...]:
    """Returns what the names of a token file and of its masks have in common.

    >>> _subject("sft_text_document.bin"), _subject("sft_loss_mask_document.bin")
    (('sft', 'document'), ('sft', 'document'))
    """
    return tuple(word for word in _words(name) if word not in _ROLES)


def _by_subject(names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
    found = collections.defaultdict(list)
    for name in sorted(names):
        found[_subject(name)].append(name)
    return found


class Neighbours:
    """Pairs token files with their masks. `files` are those that the user has named."""

    def __init__(self, files: Sequence[InputFile]) -> None:
        self._files = files
        self._subjects = {
            (storage.parent(file.name), _subject(storage.base_name(file.name))) for file in files
        }
        self._names_in = functools.cache(self._listed)

    def _listed(self, folder: str) -> dict[tuple[str, ...], list[str]]:
        if (listing := storage.listing_if_allowed(folder)) is not None:
            return _by_subject(listing)
        names = {storage.base_name(f.name) for f in self._files if storage.parent(f.name) == folder}
        usual = {name.replace(*pair) for name in names for pair in _USUAL_NAMES}
        return _by_subject(names | usual)

    def _namesakes(self, file: InputFile) -> list[str]:
        names = self._names_in(storage.parent(file.name))
        return names.get(_subject(storage.base_name(file.name)), [])

    def ids_of(self, file: InputFile) -> list[InputFile]:
        """Returns the token files that a mask belongs to. Any other file is its own."""
        if _is_mask(storage.base_name(file.name)):
            names = (n for n in self._namesakes(file) if _words(n)[-1] in _ID_ENDINGS)
            found = (beside(file, name) for name in names if not _is_mask(name))
            if owners := list(filter(None, found)):
                return owners
        _check_is_no_mask(file)
        return [file]

    def is_about_ids(self, file: InputFile) -> bool:
        """Whether a file has the positions, types or lengths of a token file that is named too."""
        subject = _subject(storage.base_name(file.name))
        rest = tuple(word for word in subject if word not in _ABOUT_IDS)
        return rest != subject and (storage.parent(file.name), rest) in self._subjects

    def masks_of(self, file: InputFile) -> list[InputFile]:
        if _is_mask(storage.base_name(file.name)):  # It has such a word for another reason.
            return []
        return list(filter(None, (beside(file, n) for n in self._namesakes(file) if _is_mask(n))))


def _check_is_no_mask(file: InputFile) -> None:
    """Refuses a file of zeros and ones, if its name or its folder's says that it is a mask."""
    if not file.size or (_FLAGS | _LABELS).isdisjoint(_words("/".join(file.name.split("/")[-2:]))):
        return
    start = arrays.npy_array(file).offset if arrays.has_header(file) else 0
    if max(storage.read(file.url, start, start + (1 << 16)), default=2) <= 1:
        raise InputError(
            f"{file.name} is a loss mask, and no token file beside it has a name to match. Put the "
            "two in one folder, with names such as a.bin and a_mask.bin."
        )


def with_masks(tokens: TokenFile, files: Sequence[InputFile]) -> TokenFile:
    """Opens the masks of a token file, and checks their lengths."""
    if tokens.marks:  # An export has opened its own.
        return tokens
    for file in files:
        words = _words(storage.base_name(file.name))
        has_labels = words[-1] != "loss" and _FLAGS.isdisjoint(words)
        index = beside(file, storage.base_name(file.name)[:-3] + "idx") if "bin" in words else None
        array = megatron.open_indexed((file,), index).ids if index else _array(file, tokens.ids)
        if array.rows == tokens.ids.rows:
            mask = Mask(array, has_labels, is_attention="attention" in words)
            sidecars = (*filter(None, (file, index)), *tokens.sidecars)
            tokens = tokens._replace(masks=(*tokens.masks, mask), sidecars=sidecars)
        # A whole array of labels that is shorter has the classes of some texts.
        elif not (has_labels and arrays.has_header(file)):
            raise InputError(
                f"{file.name} is named as the loss mask of {tokens.ids}, but has {array.rows:,} "
                f"values for {tokens.ids.rows:,} tokens. One of them may be cut short. {_REMEDY}"
            )
    return tokens


def _array(file: InputFile, ids: Ids) -> ArrayFile:
    if not arrays.has_header(file):
        widths = (n for n in (2, 4, 8) if n * ids.rows == file.size)
        return arrays.raw_array(file, np.dtype(f"<i{next(widths, 1)}"), (), "the loss mask")
    array = arrays.npy_array(file)
    if array.fortran or array.dtype.kind not in "biuf":
        raise InputError(f"{file.name} is no plain array of numbers in C order. {_REMEDY}")
    return array._replace(shape=(int(np.prod(array.shape)),))


def check_none_is_missing(files: Sequence[TokenFile]) -> None:
    """Refuses a numbered series of token files, of which only some have masks."""
    series = collections.defaultdict[tuple[str, str], dict[bool, Ids]](dict)
    for file in files:
        folder, _, name = str(file.ids).rpartition("/")
        series[folder, re.sub(r"\d+", "0", name)][bool(file.masks)] = file.ids
    if mixed := next((each for each in series.values() if len(each) > 1), None):
        raise InputError(
            f"{mixed[True]} has a loss mask beside it, and {mixed[False]} has none. Fetch it or, "
            "if all its tokens are targets, move that file to another folder and name both folders."
        )


def targets(mask: Mask, values: np.ndarray, ids: np.ndarray, position: int) -> np.ndarray:
    """Tells which of some ids a mask makes targets. They begin at `position` in their file."""
    if mask.is_attention:  # It may number the sequences of a pack.
        return values != 0
    if mask.has_labels:
        is_target = values == ids.astype(values.dtype)
        is_known = is_target | (values == np.array(IGNORED_LABEL).astype(values.dtype))
    else:
        is_target = values == 1
        is_known = is_target | (values == 0)
    if not is_known.all():
        place = int(is_known.argmin())
        wanted = "0 or 1"
        if mask.has_labels:
            wanted = f"the token's own id, {ids[place]}, or {IGNORED_LABEL}"
        raise InputError(
            f"{mask.values}: value {position + place:,} is {values[place]}, and a loss mask can "
            f"only have {wanted}. {_REMEDY}"
        )
    return is_target
