"""Chooses the BOS and EOS tokens that go around each document."""

from typing import Any

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._tokenizers.files import CONFIG, Tokenizer, TokenizerFile
from tfshards._tokenizers.library import UnencodableError
from tfshards._tokenizers.pieces import PieceTokenizer

_PROBES = ("a", "hello world", "1", ".", "一")


def choose_bos(choice: str | None, file: TokenizerFile, tokenizer: Tokenizer) -> int | None:
    if choice != "auto":
        return _named("bos", choice, file, tokenizer)
    before, _ = frame_of(tokenizer)
    wants_one = file.settings.get("add_bos_token")
    if isinstance(tokenizer, PieceTokenizer):
        return tokenizer.bos_id if wants_one else None
    if isinstance(wants_one, bool) and wants_one != bool(before):
        log.warning(
            f"{CONFIG} of {file.name} has add_bos_token={str(wants_one).lower()}, but its "
            f"post-processor adds {'one' if before else 'none'}, and that is followed here. "
            "Pass --bos=TOKEN or --bos=none to choose."
        )
    _warn_if_cut("bos", before, 0, tokenizer)
    return before[0] if before else None


def _warn_if_cut(role: str, ids: list[int], kept: int, tokenizer: Tokenizer) -> None:
    if len(ids) > 1:
        tokens = [str(tokenizer.id_to_token(each)) for each in ids]
        log.warning(
            f"{tokenizer.name} puts {' '.join(tokens)} {'after' if kept else 'before'} a text, and "
            f"only {tokens[kept]} is kept. Pass --{role}=TOKEN or --{role}=none to choose."
        )


def choose_eos(choice: str | None, file: TokenizerFile, tokenizer: Tokenizer) -> int | None:
    if choice != "auto":
        return _named("eos", choice, file, tokenizer)
    _, after = frame_of(tokenizer)
    _warn_if_cut("eos", after, -1, tokenizer)
    if after:
        return after[-1]
    if (token_id := named_eos(file, tokenizer)) is not None:
        return token_id
    if token := _eos_token(file):
        return _named("eos", token, file, tokenizer)
    raise OptionError(
        f"{file.name} names no EOS token, in its post-processor, tokenizer_config.json or "
        f"config.json. Pass --eos=TOKEN or --eos=none.{_special_tokens(tokenizer)}"
    )


def named_eos(file: TokenizerFile, tokenizer: Tokenizer) -> int | None:
    """Returns the id of the EOS that the tokenizer's or the model's config names, if any."""
    if token := _eos_token(file):
        is_text = isinstance(token, str) and token == token.encode(errors="replace").decode()
        return tokenizer.token_to_id(token) if is_text else None
    token_id = file.config("config.json").get("eos_token_id")
    token_id = token_id[0] if token_id and isinstance(token_id, list) else token_id
    return token_id if isinstance(token_id, int) and 0 <= token_id <= tokenizer.max_id else None


def _eos_token(file: TokenizerFile) -> Any:
    token = file.config(CONFIG).get("eos_token")
    return token.get("content") if isinstance(token, dict) else token


def _named(role: str, token: str | None, file: TokenizerFile, tokenizer: Tokenizer) -> int | None:
    if token is None or token == "none":
        return None
    is_text = isinstance(token, str) and token == token.encode(errors="replace").decode()
    token_id = tokenizer.token_to_id(token) if is_text else None
    if token_id is None:
        raise OptionError(
            f'The {role.upper()} token "{token}" is not in the vocabulary of {file.name}. '
            f"Give --{role} a token, auto or none.{_special_tokens(tokenizer)}"
        )
    return token_id


def _special_tokens(tokenizer: Tokenizer) -> str:
    special = tokenizer.special_tokens()
    return f" Its special tokens include {' '.join(special[:8])}" if special else ""


def frame_of(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the ids that the post-processor puts before and after a text."""
    for probe in (*_PROBES, *filter(None, map(tokenizer.id_to_token, range(8)))):
        try:
            plain, framed = tokenizer.encode(probe).tolist(), tokenizer.encode_framed(probe)
        except UnencodableError:  # A small vocabulary with no token for unknown text.
            continue
        for start in range(len(framed)):
            if plain and framed[start : start + len(plain)] == plain:
                return framed[:start], framed[start + len(plain) :]
    return [], []
