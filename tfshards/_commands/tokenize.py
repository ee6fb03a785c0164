"""`tfshards tokenize`: text to a token dataset."""

from collections.abc import Iterable, Sequence

from typing_extensions import Unpack

from tfshards._base.choices import EngineName, SpecialTokens
from tfshards._build.build import build
from tfshards._build.options import WriteOptions
from tfshards._build.signatures import among, takes
from tfshards._commands.disputes import settles_disputes
from tfshards._commands.keywords import DocumentKeywords
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import RECORD_TOKENS, SHARD_TOKENS
from tfshards._inputs.files import Inputs
from tfshards._sinks.token_shards import TokenShards, TokenSizes
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.text.plain import Layout
from tfshards._sources.text.source import TextFiles
from tfshards._stages.holdout import Holdout, SplitOptions
from tfshards._stages.keep import Keep
from tfshards._stages.text.stage import Tokenize
from tfshards._storage import storage
from tfshards._tokenizers import library


@takes(RecordOptions, SplitOptions, WriteOptions)
@settles_disputes
def tokenize(
    inputs: Inputs | Iterable[str],
    out_dir: storage.PathLike,
    *,
    tokenizer: storage.PathLike = "gpt2",
    shard_tokens: int = SHARD_TOKENS,
    record_tokens: int = RECORD_TOKENS,
    drop_remainder: bool = False,
    bos: str | None = "auto",
    eos: str | None = "auto",
    text_key: str = "text",
    separator: str | None = None,
    special_tokens: SpecialTokens = "match",
    engine: EngineName = "auto",
    whole_documents: bool = False,
    keep: Sequence[str] = (),
    **options: Unpack[DocumentKeywords],
) -> Dataset:
    r"""Tokenizes text files, tables or archives into a token dataset.

    The ids are those of encoding each whole document at once, with any number of workers.

    Args:
        inputs: A file, folder or glob, or a list of them; `-` is standard input. Any other iterable
            of strings, such as a generator or `iter(texts)`, gives the documents themselves.
        out_dir: The dataset's folder.
        tokenizer: A name on the Hugging Face hub, a folder, a `tokenizer.json` or a SentencePiece
            model.
        shard_tokens: The number of tokens in every shard but the last.
        record_tokens: The number of tokens in every record but a shard's last.
        drop_remainder: Leave no short record: round `shard_tokens` down to whole records, and drop
            the tokens after the last whole one. They are counted as skipped.
        bos: The token before each document, `none`, or `auto` for what the tokenizer puts there.
        eos: The token after each document, `none`, or `auto` for the tokenizer's own.
        text_key: The key, column or feature that holds the text. `meta/body` is a member of `meta`.
        separator: What divides a text file into documents, such as `\n` for one on each line.
            Without it, a text file is one document.
        special_tokens: `match` turns a literal `<|endoftext|>` into its id; `text` encodes it as
            plain text.
        engine: The library that encodes: `tokenizers`, `gigatoken`, or `auto` for the quicker of
            those that are installed and fit. The ids are the same.
        whole_documents: Never encode a document in pieces. Memory then grows with the longest one.
        keep: The keys or columns to store with each document's file and line, such as
            `id,metadata/url`.
    """
    splits, write = among(options, SplitOptions), among(options, WriteOptions)
    records, layout = among(options, RecordOptions), Layout(text_key, separator)
    source = TextFiles(inputs, records, splits.of_files, layout)
    sink = TokenShards(out_dir, TokenSizes(shard_tokens, record_tokens, drop_remainder), write)
    with library.one_thread():
        text = Tokenize(
            tokenizer,
            text_key=text_key,
            bos=bos,
            eos=eos,
            special_tokens=special_tokens,
            engine=engine,
            whole_documents=whole_documents,
        )
        stages = [Holdout(splits, "document", text.keys, text.keys), Keep(keep), text]
        return build("tokenize", source, stages, sink, write)
