"""`tfshards tokenize-chat`: conversations, preference pairs, rated answers and prompts to ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._base.choices import EngineName, TaskName, TooLong, TrainOn
from tfshards._base.errors import OptionError, as_names, by_name
from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import among, takes
from tfshards._commands.disputes import settles_disputes
from tfshards._commands.keywords import TableKeywords
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import SHARD_TOKENS
from tfshards._inputs.files import Inputs
from tfshards._sinks.row_shards import RowShards
from tfshards._sinks.token_shards import TokenShards, TokenSizes
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.source import RecordFiles
from tfshards._stages.chat.encoding import ChatEncoder
from tfshards._stages.chat.kept import KeptOptions
from tfshards._stages.chat.keys import keys_for
from tfshards._stages.chat.limit import Limit
from tfshards._stages.chat.stage import Chat
from tfshards._stages.chat.tasks import Task
from tfshards._stages.holdout import Holdout, SplitOptions
from tfshards._stages.keep import Keep
from tfshards._stages.shuffle import Shuffle
from tfshards._storage import storage
from tfshards._tokenizers import library


@takes(RecordOptions, SplitOptions, RowOptions)
@settles_disputes
def tokenize_chat(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    tokenizer: storage.PathLike,
    task: TaskName = "auto",
    as_rows: bool = False,
    each_turn: bool = False,
    max_length: int | None = None,
    too_long: TooLong = "fail",
    chat_template: storage.PathLike | None = None,
    train_on: TrainOn = "assistant",
    template_vars: str | Mapping[str, Any] | None = None,
    date: str = "2026-01-01",
    keep: Sequence[str] = (),
    dtype: Sequence[str] | Mapping[str, Any] = (),
    optional: Sequence[str] = (),
    bos: str | None = "auto",
    eos: str | None = "auto",
    engine: EngineName = "auto",
    shard_tokens: int = SHARD_TOKENS,
    **options: Unpack[TableKeywords],
) -> Dataset:
    """Tokenizes conversations, preference pairs, rated answers or prompts, for fine-tuning.

    A conversation has `messages`, ShareGPT's `conversations`, Alpaca's `instruction` and `output`,
    or a `prompt` and a `completion`. It becomes a document whose loss mask marks the answers. The
    other tasks give rows, whose fields have TRL's names.

    Args:
        inputs: A file, folder or glob, or a list of them; `-` is standard input.
        out_dir: The dataset's folder.
        tokenizer: A name on the Hugging Face hub, a folder or a `tokenizer.json`.
        task: What to make: `sft` for conversations, `preference` for `chosen` and `rejected`,
            `rated` for answers with a true or false `label`, or `prompts` for prompts to answer.
            `auto` goes by the rows' layout.
        as_rows: Make each conversation a row of `input_ids` and `loss_mask`, and not a document.
        each_turn: Make an example for each answer, with the messages before it as its prompt.
        max_length: The most tokens in an example. A pair counts its prompt and its longer answer.
        too_long: What happens to a longer example. It can `fail` the run, lose its end
            (`truncate`), or be left out (`skip`).
        chat_template: A Jinja file, the name of one of the tokenizer's templates, or `none` to
            join each prompt and completion as they are. By default, the tokenizer's own.
        train_on: Which tokens are targets: every answer of the `assistant`, only the `last` answer,
            or `all` tokens.
        template_vars: More variables for the template, as a JSON object such as
            `{"enable_thinking": false}`.
        date: The date that a template gets when it asks for today's, as YYYY-MM-DD.
        keep: The keys or columns to store with each example, such as `id,source`. Rows get them
            as fields.
        dtype: For rows, a kept field's dtype, as in `answer:string`. `json` keeps any value as JSON
            text. Can be given more than once.
        optional: For rows, the kept fields to store as if they had nulls, so that a later append
            may have some.
        bos: With no template, the token before each prompt, `none`, or `auto`.
        eos: With no template, the token after each completion, `none`, or `auto`.
        engine: The library that encodes: `tokenizers`, `gigatoken`, or `auto` for the quicker of
            those that are installed and fit. The ids are the same.
        shard_tokens: The number of tokens in every shard but the last.
    """
    splits, write = among(options, SplitOptions), among(options, RowOptions)
    source = RecordFiles(inputs, among(options, RecordOptions), splits.of_files)
    chosen, names = Task(task, each_turn), as_names("keep", keep)
    kept = KeptOptions(
        columns=tuple(names),
        dtypes=by_name("dtype", dtype),
        optional=tuple(as_names("optional", optional)),
    )
    with library.one_thread():
        encoder = ChatEncoder(
            tokenizer,
            chat_template=chat_template,
            train_on=train_on,
            template_vars=template_vars,
            date=date,
            bos=bos,
            eos=eos,
            engine=engine,
        )
        if task == "auto":
            file, first_rows = source.first_records(chosen.needs, storage.to_url(out_dir))
            chosen = chosen.guessed(file, first_rows, names, train_on)
        chosen.check_train_on(train_on)
        chat = Chat(encoder, chosen, Limit(max_length, too_long), as_rows=as_rows)
        sink: RowShards | TokenShards
        if chat.schema:
            _refuse_unused("documents", shard_tokens=shard_tokens != SHARD_TOKENS)
            keeping, sink = kept.stages(chat.schema), RowShards(out_dir, write)
        else:
            for_rows = {"num_shards": write.num_shards, "index_fields": write.index_fields}
            _refuse_unused("rows (--as_rows)", dtype=dtype, optional=optional, **for_rows)
            keeping, sink = [Keep(keep)], TokenShards(out_dir, TokenSizes(shard_tokens), write)
        holdout = Holdout(splits, "conversation", *keys_for(chosen))
        stages = [holdout, *keeping, chat, Shuffle(write.seed)]
        return build("tokenize-chat", source, stages, sink, write)


def _refuse_unused(purpose: str, **given: object) -> None:
    if names := [name for name, value in given.items() if value]:
        raise OptionError(f"{names[0]} is only for a dataset of {purpose}. Drop it.")
