"""Whether a trainer's model and tokenizer suit a dataset."""

from collections.abc import Iterable
from typing import Any

from tfshards._base.errors import OptionError
from tfshards._format.stored import Stored
from tfshards._storage import storage
from tfshards._tokenizers import files


def check_causal(model: Any) -> None:
    if not hasattr(model, "can_generate"):  # A module of the user's own says nothing of its kind.
        return
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise OptionError(
            f"PlanMixin trains causal language models; got {type(model).__name__}. For other "
            "models, read the plan with tfshards.torch.train_batches."
        )


def check_tokenizer(model: Any, processor: Any, datasets: Iterable[Stored]) -> None:
    """Checks that each id of the datasets is the same token to the trainer, or else the model."""
    tokenizer = getattr(processor, "tokenizer", processor)
    vocabulary = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else _beside(model)
    tokens = {number: token for token, number in vocabulary.items()}
    named = {about["sha256"]: (d, about) for d in datasets if (about := d.manifest.tokenizer)}
    for data, about in named.values() if tokens else ():
        own = files.load(storage.read(data.url(about["file"])), about["name"])
        for number in range(own.max_id + 1):
            token, other = own.id_to_token(number), tokens.get(number)
            # With no tokenizer given, the user may have added tokens that the model's file lacks.
            if token not in (None, other) and (other or tokenizer is not None):
                raise OptionError(
                    f"{data.path} was made with {about['name']}, whose id {number:,} is {token!r}. "
                    f"To the trainer's tokenizer it is {other!r}. Tokenize with the model's "
                    "tokenizer, and pass that same one as processing_class."
                )


def _beside(model: Any) -> dict[str, int]:
    """Returns the vocabulary that lies with the model's weights on this machine, if one does."""
    import tokenizers
    from transformers.utils import cached_file

    if not (name := getattr(model, "name_or_path", None)):
        return {}
    try:
        path = cached_file(name, "tokenizer.json", local_files_only=True)
    except OSError:
        return {}
    return tokenizers.Tokenizer.from_file(path).get_vocab() if path else {}
