"""`tfshards tokenize-chat`: conversations to a token dataset with a loss mask."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._build.build import build
from tfshards._build.options import WriteOptions
from tfshards._build.signatures import among, takes
from tfshards._commands.disputes import settles_disputes
from tfshards._commands.keywords import DocumentKeywords
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import SHARD_TOKENS
from tfshards._inputs.files import Inputs
from tfshards._sinks.token_shards import TokenShards, TokenSizes
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.source import RecordFiles
from tfshards._stages.chat.keys import CONVERSATIONS, QUESTIONS
from tfshards._stages.chat.stage import Chat
from tfshards._stages.holdout import Holdout, SplitOptions
from tfshards._stages.keep import Keep
from tfshards._storage import storage
from tfshards._tokenizers import library
from tfshards._tokenizers.fast import EngineName


@takes(RecordOptions, SplitOptions, WriteOptions)
@settles_disputes
def tokenize_chat(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    tokenizer: storage.PathLike,
    chat_template: storage.PathLike | None = None,
    train_on: str = "assistant",
    template_vars: str | Mapping[str, Any] | None = None,
    date: str = "2026-01-01",
    keep: Sequence[str] = (),
    bos: str | None = "auto",
    eos: str | None = "auto",
    engine: EngineName = "auto",
    shard_tokens: int = SHARD_TOKENS,
    **options: Unpack[DocumentKeywords],
) -> Dataset:
    """Tokenizes conversations into a token dataset whose loss mask marks the answers.

    A row has `messages`, ShareGPT's `conversations`, Alpaca's `instruction` and `output`, or a
    `prompt` and a `completion`. The ids are those of `apply_chat_template` in `transformers`.

    Args:
        inputs: A file, folder or glob, or a list of them; `-` is standard input.
        out_dir: The dataset's folder.
        tokenizer: A name on the Hugging Face hub, a folder or a `tokenizer.json`.
        chat_template: A Jinja file, the name of one of the tokenizer's templates, or `none` to
            join each prompt and completion as they are. By default, the tokenizer's own.
        train_on: Which tokens are targets: every answer of the `assistant`, only the `last` answer,
            or `all` tokens.
        template_vars: More variables for the template, as a JSON object such as
            `{"enable_thinking": false}`.
        date: The date that a template gets when it asks for today's, as YYYY-MM-DD.
        keep: The keys or columns to store with each conversation's file and line, such as
            `id,source`.
        bos: With no template, the token before each prompt, `none`, or `auto`.
        eos: With no template, the token after each completion, `none`, or `auto`.
        engine: The library that encodes: `tokenizers`, `gigatoken`, or `auto` for the quicker of
            those that are installed and fit. The ids are the same.
        shard_tokens: The number of tokens in every shard but the last.
    """
    splits, write = among(options, SplitOptions), among(options, WriteOptions)
    source = RecordFiles(inputs, among(options, RecordOptions), splits.of_files)
    sink = TokenShards(out_dir, TokenSizes(shard_tokens), write)
    with library.one_thread():
        chat = Chat(
            tokenizer,
            chat_template=chat_template,
            train_on=train_on,
            template_vars=template_vars,
            date=date,
            bos=bos,
            eos=eos,
            engine=engine,
        )
        stages = [Holdout(splits, "conversation", QUESTIONS, CONVERSATIONS), Keep(keep), chat]
        return build("tokenize-chat", source, stages, sink, write)
