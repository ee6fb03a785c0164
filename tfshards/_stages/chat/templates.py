"""Finds a tokenizer's chat template, and gives it the same variables as `transformers` does."""

import contextlib
import datetime
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfshards._base.errors import OptionError
from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records import json_values
from tfshards._sources.records.conversations import Message
from tfshards._stages.chat.sandbox import CLOSING, OPENING, Sandbox
from tfshards._storage import storage
from tfshards._tokenizers.files import CONFIG, TokenizerFile
from tfshards._tokenizers.library import LibraryTokenizer

_FILE = "chat_template.jinja"
_MAX_BYTES = 1 << 22
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_WRITES_EOS = re.compile(r"(\{\{-?|\+|~)\s*eos_token\b")
_RESERVED = ("messages", "add_generation_prompt", OPENING, CLOSING)


def find_sources(choice: storage.PathLike | None, file: TokenizerFile) -> dict[str, str]:
    """Returns the source text of the `default` and `tool_use` templates, where they exist."""
    if choice is None:
        named = _own(file, "tool_use")
        if named and "default" not in named:
            raise OptionError(
                f"{file.name} has several chat templates, and no default. Choose one with "
                f"--chat_template: {', '.join(named)}."
            )
        return {name: named[name] for name in ("default", "tool_use") if name in named}
    if (name := os.fspath(choice)) == "none":
        return {}
    details = storage.info(url := storage.to_url(choice))
    if details and details["type"] != "directory":
        return {"default": _text_of(storage.read(url, 0, _MAX_BYTES + 1), name)}
    if name in (named := _own(file, name)):
        return {"default": named[name]}
    raise OptionError(
        f"chat_template must be a file, `none`, or the name of a template of {file.name} (it has "
        f"{', '.join(named) or 'no template'}); got {name!r:.200}."
    )


def _own(file: TokenizerFile, wanted: str) -> dict[str, str]:
    """Returns the tokenizer's own templates, by name.

    `chat_template.jinja` takes precedence over the config. Of the files in
    `additional_chat_templates`, only the one called `wanted` is fetched.
    """
    if content := file.fetch(_FILE):
        found, path = {"default": _text_of(content, _FILE)}, f"additional_chat_templates/{wanted}"
        if re.fullmatch(r"[\w-]+", wanted) and (other := file.fetch(f"{path}.jinja")):
            found[wanted] = _text_of(other, path)
        return found
    given = file.config(CONFIG).get("chat_template")
    given = given or file.config("chat_template.json").get("chat_template", {})
    with contextlib.suppress(TypeError, KeyError, AttributeError):
        if isinstance(given, list):
            given = {each["name"]: each["template"] for each in given}
        named = {"default": given} if isinstance(given, str) else given
        if all(isinstance(each, str) for each in named.values()):
            return named
    raise OptionError(f"The chat_template in {CONFIG} of {file.name} is neither text nor a list.")


def _text_of(content: bytes, name: str) -> str:
    if len(content) > _MAX_BYTES:
        raise OptionError(f"{name} has over {_MAX_BYTES:,} bytes, so it is no chat template.")
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
        return json.loads(text)["chat_template"] if name.lower().endswith(".json") else text
    except (ValueError, KeyError, TypeError, RecursionError):
        raise OptionError(f"{name} is no chat template in UTF-8. Give a .jinja file.") from None


def special_tokens(
    file: TokenizerFile, tokenizer: LibraryTokenizer, sources: dict[str, str]
) -> dict[str, str]:
    """Returns the variables that name tokens, such as `eos_token`, if the templates use them."""
    settings = file.config(CONFIG)
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        settings |= extra
    found = {}
    for name in sorted(set(re.findall(r"\b[a-z_]+_token\b", " ".join(sources.values())))):
        token = settings.get(name)
        if name not in settings and name.removesuffix("_token") in _ROLES:
            token = file.config("special_tokens_map.json").get(name)
            # For older models such as GPT-2, `transformers` has these in its own code.
            number = None if token else file.config("config.json").get(f"{name}_id")
            if isinstance(number, int) and 0 <= number <= tokenizer.max_id:
                token = tokenizer.id_to_token(number)
        if isinstance(token := token.get("content") if isinstance(token, dict) else token, str):
            found[name] = token
    return found


def parsed_variables(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        variables = json_values.loads(given if isinstance(given, str) else json.dumps(given or {}))
    except (ValueError, TypeError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        example = '{"enable_thinking": false}'
        raise OptionError(f"template_vars must be a JSON object, such as {example}; got {given!r}.")
    if reserved := [name for name in _RESERVED if name in variables]:
        raise OptionError(f'template_vars cannot set "{reserved[0]}", which tfshards sets.')
    return variables


def parsed_date(given: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(str(given))
    except ValueError:
        raise OptionError(f"date must be written as 2026-01-31; got {given!r}.") from None


class Template:
    """A tokenizer's chat template, with the variables that every conversation gets."""

    def __init__(
        self, sources: dict[str, str], name: str, date: datetime.date, variables: dict[str, Any]
    ) -> None:
        self.sha256 = hashlib.sha256(json.dumps(sources).encode()).hexdigest()
        self._sandboxes = {key: Sandbox(source, name, date) for key, source in sources.items()}
        self._variables = {"tools": None, "documents": None, OPENING: "", CLOSING: ""} | variables
        # Jinja writes nothing for an undefined `eos_token`, so the model would never learn to stop.
        if "eos_token" not in variables and any(map(_WRITES_EOS.search, sources.values())):
            raise OptionError(
                f"{name} writes eos_token, and the tokenizer names none. Give it, as in "
                """--template_vars='{"eos_token": "</s>"}'."""
            )

    def given(self, variables: dict[str, Any]) -> "Renderer":
        """Returns a renderer that also has one conversation's variables, such as its `tools`."""
        if reserved := [name for name in _RESERVED if variables.get(name)]:
            raise BadRowError(f'"chat_template_kwargs" sets "{reserved[0]}", which tfshards sets')
        variables = self._variables | variables
        key = "tool_use" if variables["tools"] and "tool_use" in self._sandboxes else "default"
        return Renderer(self._sandboxes[key], variables)


class Renderer(NamedTuple):
    sandbox: Sandbox
    variables: dict[str, Any]

    def __call__(self, messages: Sequence[Message], *, prompt: bool = False, **more: str) -> str:
        """With `prompt`, the text ends in the generation prompt."""
        given = {"messages": messages, "add_generation_prompt": prompt}
        return self.sandbox.render(self.variables | more | given)
