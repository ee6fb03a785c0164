#!/usr/bin/env python3
"""row_peers.py BATCH_SIZE PARQUET... prints the rows a second of `datasets` and litdata."""

import json
import os
import sys
import tempfile
from pathlib import Path

from measure import batches_per_second

os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1"}


def rows_per_second(path: Path, batch_size: int, folder: Path) -> dict[str, float]:
    import datasets
    import litdata
    import numpy as np
    import pyarrow.parquet as pq

    saved, chunks = folder / f"{path.stem}.datasets", folder / f"{path.stem}.litdata"
    datasets.disable_progress_bars()
    datasets.Dataset(pq.read_table(path)).save_to_disk(saved)
    rows = datasets.load_from_disk(saved).with_format("numpy")
    chunks.mkdir()
    cache = litdata.streaming.Cache(str(chunks), chunk_bytes="64MB")
    for number, row in enumerate(rows.to_list()):
        cache[number] = {name: np.array(v) if isinstance(v, list) else v for name, v in row.items()}
    cache.done()
    cache.merge()
    is_ragged = len({len(np.atleast_1d(each)) for each in rows[:100][rows.column_names[0]]}) > 1
    shuffled = rows.shuffle(seed=0)

    class Batches:
        def __iter__(self):
            return shuffled.iter(batch_size, drop_last_batch=True)

    loader = litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(chunks), shuffle=True),
        batch_size=batch_size,
        drop_last=True,
        collate_fn=list if is_ragged else None,
    )
    rates = batches_per_second({"datasets": Batches(), "litdata": loader}, 1)
    return {name: rate * batch_size for name, rate in rates.items()}


if __name__ == "__main__":
    size, paths = int(sys.argv[1]), list(map(Path, sys.argv[2:]))
    with tempfile.TemporaryDirectory(dir=paths[0].parent) as scratch:
        print(json.dumps({each.stem: rows_per_second(each, size, Path(scratch)) for each in paths}))
