"""`tfshards pack`: whole documents in rows of one length."""

from typing_extensions import Unpack

from tfshards._base.errors import InputError, check_choice, check_int
from tfshards._build.options import WriteKeywords, WriteOptions, takes
from tfshards._build.token_writer import SHARD_TOKENS, TokenSizes, write_tokens
from tfshards._commands.copying import Copying
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import Inputs
from tfshards._inputs.skipped import Skipped
from tfshards._sources import datasets
from tfshards._sources.packing.packs import Packer
from tfshards._sources.packing.pieces import TOO_LONG
from tfshards._storage import storage

MAX_PACK_LENGTH = 1 << 22


@takes(WriteOptions)
def pack(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    seq_len: int,
    too_long: str = "fail",
    seed: int = 0,
    shard_tokens: int = SHARD_TOKENS,
    **options: Unpack[WriteKeywords],
) -> Dataset:
    """Puts whole documents, chat or plain, into rows of one length, with little padding.

    The readers return each pack as one row, whose `weights` are 0 for every token that is not a
    target.

    Args:
        inputs: A token dataset, or a list or a glob of them.
        out_dir: The new dataset's folder.
        seq_len: The number of tokens in a pack, which is the length that you will train at.
        too_long: What happens to a document that is longer than `seq_len`. It can `fail` the run,
            be `split` with nothing lost, lose its end (`truncate`), or be left out (`skip`).
        seed: The seed that decides which documents share a pack, and the order of the packs.
        shard_tokens: The most tokens in a shard, which holds whole packs.

    Returns:
        The dataset, opened.
    """
    out_dir, write, skipped = storage.to_url(out_dir), WriteOptions(**options), Skipped()
    sizes = TokenSizes.of_packs(shard_tokens, check_int("seq_len", seq_len, 2, MAX_PACK_LENGTH))
    seq_len, seed = sizes.record_tokens, check_int("seed", seed, 0, 2**63 - 1)
    check_choice("too_long", too_long, TOO_LONG)
    copying = Copying.of("pack", inputs, out_dir, write, skipped)
    if copying.base and not copying.opened:
        return copying.base.as_it_is()
    _check_documents(copying)
    about, kept = copying.tokenizer()
    settings = {"seq_len": seq_len, "too_long": too_long, "seed": seed}
    if not (job := copying.job(write, settings | {"shard_tokens": sizes.shard_tokens}, kept)):
        return Dataset(out_dir)
    packer = Packer(
        datasets.token_source(copying.opened, datasets.Ids(), True, skipped),
        seq_len,
        too_long,
        seed,
    )
    return write_tokens(
        job,
        packer.source,
        sizes,
        max_id=copying.max_id,
        tokenizer=about,
        packer=packer,
        noun="pack",
    )


def _check_documents(copying: Copying) -> None:
    remedy = "pack takes what `tokenize`, `tokenize-chat` or `reshard --token_key` wrote."
    for each in copying.loose[:1]:
        raise InputError(f"{each.file.name} is a file, and no dataset. {remedy}")
    for data in copying.stored:
        if data.manifest.kind == "rows":
            raise InputError(f"{data.path} holds rows, and no documents. {remedy}")
        if data.num_tokens and not data.document_splits[-1]:
            raise InputError(f"{data.path} records no documents, so it has none to keep whole.")
