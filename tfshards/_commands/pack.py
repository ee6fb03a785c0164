"""`tfshards pack`: whole documents in rows of one length."""

from typing_extensions import Unpack

from tfshards._base.choices import TooLongToPack
from tfshards._build.build import build
from tfshards._build.options import WriteOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import WriteKeywords
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import SHARD_TOKENS
from tfshards._sinks.token_shards import TokenShards, TokenSizes
from tfshards._sources.datasets.opening import Datasets, Opened
from tfshards._sources.datasets.source import Documents
from tfshards._stages.packing.stage import Pack
from tfshards._storage import storage


@takes(WriteOptions)
def pack(
    inputs: Datasets,
    out_dir: storage.PathLike,
    *,
    seq_len: int,
    too_long: TooLongToPack = "fail",
    seed: int = 0,
    shard_tokens: int = SHARD_TOKENS,
    **options: Unpack[WriteKeywords],
) -> Dataset:
    """Puts whole documents, chat or plain, into rows of one length, with little padding.

    The readers return each pack as one row, whose `weights` are 0 for every token that is not a
    target.

    Args:
        inputs: A token dataset or a selection of one, or a list or a glob of them.
        out_dir: The new dataset's folder.
        seq_len: The number of tokens in a pack, which is the length that you will train at.
        too_long: What happens to a document that is longer than `seq_len`. It can `fail` the run,
            be `split` with nothing lost, lose its end (`truncate`), or be left out (`skip`).
        seed: The seed that decides which documents share a pack, and the order of the packs.
        shard_tokens: The most tokens in a shard, which holds whole packs.
    """
    packs, write = Pack(seq_len, too_long, seed), WriteOptions(**options)
    sizes = TokenSizes(shard_tokens).for_packs(packs.seq_len)
    sink = TokenShards(out_dir, sizes, write, only_packs=True)
    return build("pack", Documents(Opened("pack", inputs, out_dir)), [packs], sink, write)
