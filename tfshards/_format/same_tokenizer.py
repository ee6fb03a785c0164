"""Whether the ids of several datasets mean the same."""

from typing import Any

import orjson

from tfshards._base.errors import OptionError
from tfshards._format import layout
from tfshards._storage import storage


def check_same_tokenizer(datasets: dict[str, dict[str, Any] | None]) -> None:
    """Raises an error unless all the datasets have the same tokenizer.

    `datasets` maps each dataset's folder to the `tokenizer` entry of its manifest.
    """
    distinct = {about["sha256"]: (path, about) for path, about in datasets.items() if about}
    if len(distinct) < 2:
        return
    # Another copy of one tokenizer may have been saved with other spacing or defaults.
    meanings = {
        _canonical_form(storage.join(path, about["file"])): f"{path} with {about['name']}"
        for path, about in distinct.values()
    }
    if len(meanings) > 1:
        raise OptionError(
            "Datasets of different tokenizers cannot be combined: "
            f"{' and '.join(meanings.values())}."
        )


def _canonical_form(url: str) -> bytes:
    """Returns the parts of a `tokenizer.json` that decide the ids, as the library saves them."""
    import tokenizers  # Imported late, since a reader seldom needs it.

    content = storage.read(url)
    if storage.base_name(url) == layout.PIECES:
        return content
    saved = orjson.loads(tokenizers.Tokenizer.from_str(content.decode("utf-8-sig")).to_str())
    for key in ("truncation", "padding", "post_processor", "decoder"):
        saved.pop(key, None)
    return orjson.dumps(saved, option=orjson.OPT_SORT_KEYS)
