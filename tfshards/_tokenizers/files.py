"""Finding a tokenizer's files."""

import contextlib
import dataclasses
import hashlib
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

import orjson

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._base.words import counted, without_secrets
from tfshards._format import layout
from tfshards._inputs import kinds
from tfshards._inputs.probing import optional
from tfshards._storage import storage
from tfshards._tokenizers import pieces
from tfshards._tokenizers.added import with_added_tokens
from tfshards._tokenizers.library import LibraryTokenizer

CONFIG = "tokenizer_config.json"
_POINTER_BYTES = 1024  # A Git LFS pointer is smaller than this.
_MAIN_FILE = "tokenizer.json"
# XLM-R's `sentencepiece.bpe.model` is left out, because the models that use it shift its ids.
_MAIN_FILES = (_MAIN_FILE, "tokenizer.model", "spiece.model")
# The types of model for which `transformers` 5 runs `tokenizer.json` as it is written, although
# their `tokenizer_config.json` may name `LlamaTokenizer`.
_RUN_AS_WRITTEN = re.compile(
    r"m(istral|ixtral|inistral)\w*|pixtral|voxtral\w*|phi3(_v)?|phimoe|(vip)?llava(_next)?|openvla"
    r"|arctic|aria|ernie4_5(_moe)?|fuyu|h2ovl_chat|internlm[23]|iquestcoder|jamba|minicpm[3v]"
    r"|nemotron|paddleocr_vl|persimmon|stablelm"
)

Tokenizer = LibraryTokenizer | pieces.PieceTokenizer
# Returns the content of a file of the tokenizer's folder or hub repository, if it is there.
_Fetch = Callable[[str], bytes | None]
# Loading is slow, so a tokenizer is shared for as long as anything holds it.
_IN_USE = weakref.WeakValueDictionary[tuple[bytes, str, bool], Tokenizer]()


class _UnfetchedError(OptionError):
    """The hub could not be asked, or gave no clear answer, so the file may or may not exist."""


def load(content: bytes, name: str, *, match_special: bool = True) -> Tokenizer:
    if pieces.is_model(content):
        return pieces.PieceTokenizer(content, name)
    start = content[:_POINTER_BYTES]
    if (kind := kinds.identify("", lambda size: start[:size])).format == "lfs":
        raise OptionError(kinds.describe(name, kind))
    return LibraryTokenizer(content, name, match_special=match_special)


@dataclasses.dataclass(frozen=True)
class TokenizerFile:
    """A `tokenizer.json` or a SentencePiece model, with access to the files beside it.

    `settings` is the parsed `tokenizer_config.json` beside it, or an empty dict.
    """

    name: str
    content: bytes
    fetch: _Fetch
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def find(cls, tokenizer: storage.PathLike) -> "TokenizerFile":
        """Finds a tokenizer in a file, in a folder, or else by name on the Hugging Face hub."""
        url, name = storage.to_url(tokenizer), os.fspath(tokenizer)
        details = storage.info(url)
        if details and details["type"] != "directory":
            file = cls(name, storage.read(url), _folder(storage.parent(url)))
            return file._configured() if storage.base_name(url) in _MAIN_FILES else file
        places = [_folder(url)] if details else []
        # A local folder without a tokenizer, such as an earlier out_dir called `gpt2`, must not
        # hide the hub's tokenizer of that name.
        problem = f"it is a folder with no {_MAIN_FILE}" if details else "there is no such file"
        if storage.is_local(name) and not name.startswith(("/", ".", "~")):
            places.append(_hub(name))
            problem += f", and no {_MAIN_FILE} could be fetched from the hub under that name"
        for fetch in places:
            with contextlib.suppress(_UnfetchedError):
                if content := next(filter(None, map(fetch, _MAIN_FILES)), None):
                    return cls(name, content, fetch)._configured()
        raise OptionError(
            f'Unknown tokenizer "{name}": {problem}. Give --tokenizer a hub name such as gpt2 '
            f"(set HF_TOKEN for a gated one), a folder, a {_MAIN_FILE} or a SentencePiece model."
        )

    def _configured(self) -> "TokenizerFile":
        try:
            settings = self.config(CONFIG)
        except OptionError as error:
            raise OptionError(
                f"{error} It may add tokens. To do without it, copy {_MAIN_FILE} alone to a "
                "folder, and pass that as --tokenizer."
            ) from None
        content, added = self.content, list[str]()
        # Content that is not a tokenizer.json is left as it is, for `load` to accept or refuse.
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            content, added = with_added_tokens(content, settings)
        if added:
            log.info(f"{CONFIG} adds {counted(len(added), 'token')}: {' '.join(added[:8])}")
        return dataclasses.replace(self, content=content, settings=settings)

    def load(self, *, match_special: bool = True) -> Tokenizer:
        key = self.content, self.name, match_special
        if (found := _IN_USE.get(key)) is None:
            found = _IN_USE[key] = load(self.content, self.name, match_special=match_special)
        return found

    def as_transformers_runs_it(self) -> "TokenizerFile":
        """Returns the tokenizer with the changes that `transformers` makes when it loads it.

        Its `LlamaTokenizer` class, which Llama 2 uses, marks spaces in its own way, whatever the
        file says. The model's type in `config.json` decides whether that class is used.
        """
        return self if self.keeps_own_spaces() else self._with_llama_spaces()

    def keeps_own_spaces(self) -> bool:
        """Whether only the model's type spares it a change by `LlamaTokenizer`."""
        if self._with_llama_spaces() is self:
            return False
        return bool(_RUN_AS_WRITTEN.fullmatch(str(self.config("config.json").get("model_type"))))

    def _with_llama_spaces(self) -> "TokenizerFile":
        is_llama = str(self.settings.get("tokenizer_class")).startswith("LlamaTokenizer")
        if not is_llama or pieces.is_model(self.content):
            return self
        description = self.load().description  # type: ignore[union-attr]
        if not description["model"].get("byte_fallback"):
            return self
        scheme = "always" if self.settings.get("legacy") else "first"
        scheme = "never" if self.settings.get("add_prefix_space") is False else scheme
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        changed = description | {"normalizer": None, "pre_tokenizer": spaces}
        if changed == description:
            return self
        return dataclasses.replace(self, content=orjson.dumps(changed))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def kept(self) -> dict[str, Any]:
        """The copy of the tokenizer that a dataset keeps, as `{file name: content}`."""
        return {layout.PIECES if pieces.is_model(self.content) else layout.TOKENIZER: self.content}

    def describe(self) -> dict[str, Any]:
        """Returns the manifest's entry for the tokenizer."""
        (file,) = self.kept
        return {"name": without_secrets(self.name), "sha256": self.sha256, "file": file}

    def config(self, file_name: str) -> dict[str, Any]:
        content = self.fetch(file_name) or b"{}"
        try:
            return dict(orjson.loads(content.decode("utf-8-sig")))
        except (TypeError, ValueError) as error:
            raise OptionError(f"{file_name} of {self.name} is not valid: {error}.") from None


def _folder(url: str) -> _Fetch:
    return lambda file_name: optional(storage.read_if_present, storage.join(url, file_name))


def _hub(repository: str) -> _Fetch:
    """Fetches from the hub's cache first, so that a rerun gets the first run's tokenizer."""
    return lambda name: _from_snapshot(repository, name) or _from_client(repository, name)


def _from_snapshot(repository: str, file_name: str) -> bytes | None:
    """Reads a file straight from the hub's cache, whose layout is documented.

    That saves importing the hub's client, which takes a fifth of a second.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = storage.join(storage.to_url(HF_HUB_CACHE), f"models--{repository.replace('/', '--')}")
    commit = storage.read_if_present(storage.join(folder, "refs", "main"))
    if not commit:
        return None
    return storage.read_if_present(storage.join(folder, "snapshots", commit.decode(), file_name))


def _from_client(repository: str, file_name: str) -> bytes | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # The cache also remembers that a repository lacks a file.
        path = try_to_load_from_cache(repository, file_name)
        path = path or hf_hub_download(repository, file_name)
    except (errors.EntryNotFoundError, errors.HFValidationError, errors.HfHubHTTPError) as error:
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        is_absent = isinstance(error, errors.EntryNotFoundError) and not is_offline
        # A mirror's 404 lacks the header by which the client knows that a file is absent.
        answer = getattr(error.__cause__, "response", None)
        if not is_absent and getattr(answer, "status_code", None) != 404:
            # Treating the file as absent would make the ids depend on the network.
            raise _UnfetchedError(
                f"{file_name} of {repository} could not be fetched, and the ids may depend on it. "
                "Try again online."
            ) from None
        return None
    return storage.read(path) if isinstance(path, str) else None
