"""Finding a tokenizer's files, and choosing the tokens that frame a document."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from typing import Any

import orjson

from tfshards._base.errors import OptionError
from tfshards._base.words import without_secrets
from tfshards._format import layout, storage
from tfshards._sources.text.library import LibraryTokenizer, UnencodableError

_MAIN_FILE = "tokenizer.json"
_PROBES = ("a", "hello world", "1", ".", "一")

# Returns the content of a file of the tokenizer's folder or hub repository, if it is there.
_Fetch = Callable[[str], bytes | None]


@dataclasses.dataclass(frozen=True)
class TokenizerFile:
    """A `tokenizer.json`, with access to the files beside it."""

    name: str
    content: bytes
    fetch: _Fetch

    @classmethod
    def find(cls, tokenizer: storage.PathLike) -> "TokenizerFile":
        """Takes a file, a folder, or else a name on the Hugging Face hub."""
        url, name = storage.to_url(tokenizer), os.fspath(tokenizer)
        details = storage.info(url)
        if details and details["type"] != "directory":
            return cls(name, storage.read(url), _folder(storage.parent(url)))
        if details and (content := _folder(url)(_MAIN_FILE)):
            return cls(name, content, _folder(url))
        # A folder that happens to be called `gpt2`, such as an earlier out_dir, hides nothing.
        problem = f"it is a folder with no {_MAIN_FILE}" if details else "there is no such file"
        if storage.is_local(name) and not name.startswith(("/", ".", "~")):
            if content := _hub(name)(_MAIN_FILE):
                return cls(name, content, _hub(name))
            problem += f", and no {_MAIN_FILE} could be fetched from the hub under that name"
        raise OptionError(
            f'Unknown tokenizer "{name}": {problem}. Give --tokenizer a hub name such as gpt2 '
            f"(set HF_TOKEN for a gated one), a folder or a {_MAIN_FILE}."
        )

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def describe(self) -> dict[str, Any]:
        """What a manifest says of the tokenizer."""
        return {"name": without_secrets(self.name), "sha256": self.sha256, "file": layout.TOKENIZER}

    def config(self, file_name: str) -> dict[str, Any]:
        try:
            return dict(orjson.loads((self.fetch(file_name) or b"{}").decode("utf-8-sig")))
        except (TypeError, ValueError) as error:
            raise OptionError(f"{file_name} of {self.name} is not valid: {error}.") from None


def _folder(url: str) -> _Fetch:
    return lambda file_name: storage.read_if_present(storage.join(url, file_name))


def _hub(repository: str) -> _Fetch:
    """The cached copy comes first: a rerun must get the tokenizer of the first run."""
    return lambda name: _from_snapshot(repository, name) or _from_client(repository, name)


def _from_snapshot(repository: str, file_name: str) -> bytes | None:
    """Reads the hub cache's documented layout. Importing the client takes a fifth of a second."""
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
        is_absent = isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, errors.LocalEntryNotFoundError
        )
        if file_name != _MAIN_FILE and not is_absent:  # The EOS must not depend on the network.
            raise OptionError(
                f"{file_name} of {repository} could not be fetched, and it may name the EOS "
                "token. Pass --eos=TOKEN, or try again online."
            ) from None
        return None
    return storage.read(path) if isinstance(path, str) else None


def choose_bos(choice: str | None, file: TokenizerFile, tokenizer: LibraryTokenizer) -> int | None:
    if choice != "auto":
        return _named("bos", choice, file, tokenizer)
    before, _ = _frame(tokenizer)
    return before[0] if before else None


def choose_eos(choice: str | None, file: TokenizerFile, tokenizer: LibraryTokenizer) -> int | None:
    if choice != "auto":
        return _named("eos", choice, file, tokenizer)
    _, after = _frame(tokenizer)
    if after:
        return after[-1]
    token = file.config("tokenizer_config.json").get("eos_token")
    if token := token.get("content") if isinstance(token, dict) else token:
        return _named("eos", token, file, tokenizer)
    token_id = file.config("config.json").get("eos_token_id")
    token_id = token_id[0] if token_id and isinstance(token_id, list) else token_id
    if isinstance(token_id, int) and 0 <= token_id <= tokenizer.max_id:
        return token_id
    raise OptionError(
        f"{file.name} names no EOS token, in its post-processor, tokenizer_config.json or "
        f"config.json. Pass --eos=TOKEN or --eos=none.{_special_tokens(tokenizer)}"
    )


def _named(
    role: str, token: str | None, file: TokenizerFile, tokenizer: LibraryTokenizer
) -> int | None:
    if token is None or token == "none":
        return None
    token_id = (
        tokenizer.token_to_id(token)
        if isinstance(token, str) and token == token.encode(errors="replace").decode()
        else None
    )
    if token_id is None:
        raise OptionError(
            f'The {role.upper()} token "{token}" is not in the vocabulary of {file.name}. '
            f"Give --{role} a token, auto or none.{_special_tokens(tokenizer)}"
        )
    return token_id


def _special_tokens(tokenizer: LibraryTokenizer) -> str:
    special = [token["content"] for token in tokenizer.added_tokens if token.get("special")]
    return f" Its special tokens include {' '.join(special[:8])}" if special else ""


def _frame(tokenizer: LibraryTokenizer) -> tuple[list[int], list[int]]:
    """Returns the ids that the post-processor puts before and after a text."""
    for probe in (*_PROBES, *filter(None, map(tokenizer.id_to_token, range(8)))):
        try:
            plain, framed = tokenizer.encode(probe).tolist(), tokenizer.encode_framed(probe)
        except UnencodableError:  # A small vocabulary with no token for unknown text.
            continue
        for start in range(len(framed) if plain else 0):
            if framed[start : start + len(plain)] == plain:
                return framed[:start], framed[start + len(plain) :]
    return [], []
