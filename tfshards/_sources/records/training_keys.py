"""The keys of rows and messages that bear on what is trained on: flags, media and arguments.

Each is followed or refused by name. Any other key, such as an id or a time, is only metadata.
"""

import functools
import re
from typing import Any

from tfshards._flow.bad_rows import BadRowError

# The names that OpenAI, Axolotl, ms-swift, LLaMA-Factory, slime, Tinker and torchtune use. Each has
# the value that means "train on this message".
_FLAGS = {
    **dict.fromkeys(["weight", "train", "training", "trainable", "loss"], True),
    **dict.fromkeys(["loss_weight", "loss_mask", "step_loss_mask"], True),
    "masked": False,
}
_MESSAGE_FLAG = re.compile(
    r"(\w+_)?(train(ed|ing|able)?|loss|mask(ed)?|weights?|learn|supervised?)(_\w+)?|ignored?|skip"
)
# A row has many more kinds of metadata, such as `train_split` or `molecular_weight`.
_ROW_FLAG = re.compile(
    r"((sample|example|loss)_)?weights?|loss_scale|(\w*(loss|assistant|completion)_)?masks?"
    r"|masked|train(able|_on_\w+)?|roles_to_train"
)
_MEDIA = re.compile(r"(input_)?(image|img|audio|video)s?(_(path|url|file|byte|base64|data)s?)?")
_ARGUMENTS = ("enable_thinking", "reasoning_effort", "thinking_budget")
_OTHER_ARGUMENTS = re.compile(r"chat_template|(apply_chat_)?template_(kwargs|args|vars)")
BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_TEXT_TYPES = ("text", "input_text", "output_text")
_EMPTY: tuple[Any, ...] = (None, "", [], "[]", {})


@functools.lru_cache(maxsize=1024)
def bears_on_training(key: str) -> bool:
    """Whether a row's key, in lower case, is one that `row_arguments` follows or refuses."""
    patterns = (_ROW_FLAG, _MEDIA, _OTHER_ARGUMENTS)
    return key in _ARGUMENTS or any(each.fullmatch(key) for each in patterns)


def row_arguments(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a row's arguments for the template, and refuses the keys that cannot be followed."""
    arguments = {}
    for key, value in record.items():
        if not bears_on_training(key) or value in _EMPTY:
            continue
        if key in _ARGUMENTS:
            arguments[key] = _boolean(key, value) if key == "enable_thinking" else value
        elif _MEDIA.fullmatch(key):
            raise _media_error(f'the row has "{key}"')
        elif _OTHER_ARGUMENTS.fullmatch(key):
            raise BadRowError(
                f'the row has "{key}", which cannot be followed',
                'Give a template as --chat_template, and its arguments as "chat_template_kwargs".',
            )
        elif not _changes_nothing(key, str(value).lower()):
            raise _flag_error("the row", key, value)
    return arguments


def _changes_nothing(key: str, value: str) -> bool:
    if key == "mask":  # NeMo names the role that is not trained on.
        return value in ("user", "human")
    usual = not key.startswith(("masked", "train_on_input"))
    return BOOLEANS.get(value) is usual


def with_weight(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message in which `weight` is 0 or 1 if any flag says whether to train on it."""
    votes = {}
    for key, value in message.items():
        if (name := key.lower()) in _FLAGS and value != "":
            votes[key] = _boolean(key, value) == _FLAGS[name]
        else:
            _refuse_unfollowed("a message", key, value)
    if len(set(votes.values())) > 1:
        raise BadRowError(f"the flags of a message disagree: {', '.join(votes)}")
    rest = {key: value for key, value in message.items() if key != "weight"}
    return rest | {"weight": int(all(votes.values()))} if votes else rest


def flag_of(message: dict[str, Any]) -> str:
    """Returns the key from which a message got its `weight`."""
    return next(key for key in message if key.lower() in _FLAGS)


def checked_part(part: Any, role: str) -> Any:
    """Returns a part of a message's content. A text gets the form that templates take."""
    if not isinstance(part, dict):
        return part
    kind = str(part.get("type", "text"))
    if _MEDIA.match(kind) or kind in ("file", "input_file"):
        raise _media_error(f"a message holds {kind!r:.40}")
    if role in ("tool", "ipython"):  # A tool's result may have any keys, such as a `weight` in kg.
        return part
    for key, value in part.items():
        _refuse_unfollowed("a part of a message", key, value)
    texts = [part[key] for key in ("text", "value", "content") if isinstance(part.get(key), str)]
    return part | {"type": "text", "text": texts[0]} if texts and kind in _TEXT_TYPES else part


def _refuse_unfollowed(holder: str, key: str, value: Any) -> None:
    if _MEDIA.fullmatch(key.lower()) and value not in _EMPTY:
        raise _media_error(f'{holder} has "{key}"')
    if _MESSAGE_FLAG.fullmatch(key.lower()) and value not in _EMPTY:
        raise _flag_error(holder, key, value)


def _boolean(key: str, value: Any) -> bool:
    if (found := BOOLEANS.get(str(value).lower())) is None:
        raise BadRowError(f'"{key}" is {value!r:.40}, not true, false, 1 or 0')
    return found


def _media_error(problem: str) -> BadRowError:
    return BadRowError(f"{problem}, and only text can be kept", "To do without it, remove it.")


def _flag_error(holder: str, key: str, value: Any) -> BadRowError:
    return BadRowError(
        f'{holder} has "{key:.40}": {value!r:.40}, which cannot be followed',
        'Remove it, and put "weight": 0 in the answers that should not be trained on.',
    )
