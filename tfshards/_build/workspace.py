"""Where the steps of a job put what they make, and how a rerun finds it.

The work folder inside `out_dir` holds:

    job.json       what is being written
    commit.json    the new manifest and the files that it retires, once the commit has begun
    receipts/      one small JSON file for each finished step
    parts/         data on its way from one step to another
    staged/        finished files, while an older dataset still has their names
    beam/          the steps that a Beam pipeline runs, and their results
"""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, cast

from tfshards._base.errors import DatasetError
from tfshards._build.receipts import Receipt, Receipts
from tfshards._build.settings import FileContent
from tfshards._format import layout
from tfshards._format.origins import Origins
from tfshards._format.origins_file import OriginsWriter
from tfshards._format.recipe import JobRecipe
from tfshards._format.shard import ShardWriter, SummingFile
from tfshards._storage import storage

RECEIPTS, PARTS, STAGED, BEAM = FOLDERS = ("receipts", "parts", "staged", "beam")
COMMIT = "commit.json"

_JOB_KEYS = {"command", "options", "inputs", "software", "division", "replacing", "total_weight"}


@dataclasses.dataclass
class OpenShard:
    """A shard that is being written.

    Attributes:
        writer: Takes the records.
        origins: Takes their origins, if they have any.
        receipt: The step's receipt, which is filled in when the shard is finished.
    """

    writer: ShardWriter
    origins: OriginsWriter | None
    receipt: Receipt = dataclasses.field(default_factory=Receipt)

    def add_origins(self, origins: Origins) -> None:
        if self.origins:
            self.origins.write(origins)


@dataclasses.dataclass(frozen=True)
class Workspace:
    """A job's files. With `replacing`, finished files wait in `staged/` for the commit."""

    out_dir: str
    replacing: bool = False

    def url(self, *names: str) -> str:
        return storage.join(self.out_dir, layout.WORK, *names)

    def job(self) -> JobRecipe | None:
        """Returns what `job.json` says, or None if no job has begun."""
        if not (content := storage.read_if_present(url := self.url(layout.JOB))):
            return None
        with contextlib.suppress(ValueError):
            job = json.loads(content)
            if isinstance(job, dict) and job.keys() >= _JOB_KEYS:
                return cast(JobRecipe, job)
        raise DatasetError(
            f"{url} is damaged, so the unfinished dataset in {self.out_dir} cannot be resumed. "
            "Run its command with --overwrite to start afresh."
        )

    def part_url(self, name: str) -> str:
        return self.url(PARTS, name)

    def output_url(self, name: str) -> str:
        """Returns where one of the dataset's files is kept until the commit."""
        if self.replacing:
            # Users' globs must not find a staged shard.
            return self.url(STAGED, name.replace(".tfrecord", ".shard"))
        return storage.join(self.out_dir, name)

    def create_part(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        # Parts are not synced, since most are removed before they would reach the disk. A rerun
        # verifies the checksums of any that remain.
        return storage.create(self.part_url(name), sync=False)

    def create_output(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """Opens an output. The caller must save a receipt that lists `name` inside the block."""
        return storage.create(self.output_url(name), scratch=self.url(STAGED))

    def write_file(self, name: str, content: FileContent) -> dict[str, Any]:
        """Writes an output that is no shard, and returns its entry in the manifest."""
        with self.create_output(name) as raw:
            file = SummingFile(raw)
            content(file) if callable(content) else file.write(content)
            self.save_receipt(name, {}, {name: file.size})
        return {"size": file.size, "crc32c": file.checksum}

    def save_receipt(
        self, key: str, receipt: Receipt, outputs: dict[str, int] | None = None
    ) -> None:
        """Records that a step is done, once `outputs` exist with these sizes.

        A receipt is saved before its outputs get their names, so every file that a job has put in
        `out_dir` is known to be tfshards' own.
        """
        content = json.dumps({**receipt, "outputs": outputs or {}}).encode()
        storage.write(self.url(RECEIPTS, f"{key}.json"), content, sync=False)

    def all_receipts(self) -> Receipts:
        """Returns the readable receipts by key, whether or not their outputs came to exist."""
        receipts, folder = {}, self.url(RECEIPTS)
        names = [name for name in storage.sizes(folder) if name.endswith(".json")]
        urls = (storage.join(folder, name) for name in names)
        # A running job may remove one meanwhile, and a power cut may have cut one short.
        contents = storage.for_each(storage.read_if_present, urls, folder)
        for name, content in zip(names, contents, strict=True):
            if receipt := _parsed(content):
                receipts[name.removesuffix(".json")] = receipt
        return receipts

    def written_files(self) -> set[str] | None:
        """Returns the names of this job's outputs, or None if a receipt cannot be read."""
        receipts = self.all_receipts()
        present = sum(name.endswith(".json") for name in storage.sizes(self.url(RECEIPTS)))
        if len(receipts) < present:
            return None
        return {name for receipt in receipts.values() for name in receipt["outputs"]}

    def finished_receipts(self) -> Receipts:
        receipts = self.all_receipts()
        sizes = storage.sizes(storage.parent(self.output_url("any"))) if receipts else {}
        return {
            key: receipt
            for key, receipt in receipts.items()
            if all(
                sizes.get(storage.base_name(self.output_url(name))) == size
                for name, size in receipt["outputs"].items()
            )
        }

    @contextlib.contextmanager
    def create_shard(
        self, number: int, name: str, index_width: int, identity: str, root: str | None, page: int
    ) -> Iterator[OpenShard]:
        """Opens a shard. When the block ends, its index and its receipt are written too.

        If its records have origins, `root` is their folder, and `page` is how many a page holds.
        """
        origins, origins_name = None, layout.origins_of(index_name := layout.shard_index(number))
        self.retire(shard_key(number), identity)
        with contextlib.ExitStack() as stack:
            writer = ShardWriter(stack.enter_context(self.create_output(name)), index_width)
            if root is not None:
                file = SummingFile(stack.enter_context(self.create_output(origins_name)))
                origins = OriginsWriter(file, root, page)
            with storage.reporting(self.output_url(name)):
                yield (opened := OpenShard(writer, origins))
                files = {origins_name: origins.finish()} if origins else {}
            shard, index = writer.finish(name, index_name)
            stack.enter_context(self.create_output(index_name)).write(index)
            sizes = {name: shard.size, index_name: len(index)}
            sizes |= {other: entry["size"] for other, entry in files.items()}
            opened.receipt = {"identity": identity, "shard": vars(shard), "files": files}
            self.save_receipt(shard_key(number), opened.receipt, sizes)

    def retire(self, key: str, identity: str) -> None:
        """Removes a step's earlier outputs if their identity differs from `identity`.

        They were made from other inputs, and could be mistaken for the new outputs.
        """
        earlier = _parsed(storage.read_if_present(self.url(RECEIPTS, f"{key}.json")))
        if earlier and earlier.get("identity") != identity:
            self.remove_outputs(earlier["outputs"])

    def forget_readers(self, urls: Iterable[str]) -> None:
        """Removes the receipts of tasks that may have read any of `urls`, so they run again."""
        changed = set(urls)
        for key, receipt in self.all_receipts().items():
            if "reads" in receipt and (receipt["reads"] is None or changed & {*receipt["reads"]}):
                storage.remove(self.url(RECEIPTS, f"{key}.json"))

    def remove_outputs(self, names: Iterable[str]) -> None:
        urls = map(self.output_url, filter(layout.is_plain_name, names))
        storage.for_each(storage.remove, urls, self.out_dir)

    def make_folders(self) -> None:
        for folder in FOLDERS:
            storage.make_folder(self.url(folder))

    def remove_parts(self, names: Iterable[str]) -> None:
        storage.for_each(storage.remove, map(self.part_url, names), self.out_dir)

    def remove_folder(self, folder: str) -> None:
        storage.remove_files_in(self.url(folder))
        storage.remove_empty_folder(self.url(folder))

    def discard(self) -> None:
        """Removes the work folder and the outputs of an unfinished job, and no other files."""
        receipts = self.all_receipts().values()
        self.remove_outputs(name for each in receipts for name in each["outputs"])
        self.remove()

    def remove(self) -> None:
        """Removes the work folder. The two files that tell a rerun what to do go last."""
        for folder in FOLDERS:
            self.remove_folder(folder)
        storage.remove(self.url(layout.JOB))
        storage.remove(self.url(COMMIT))
        storage.remove_empty_folder(self.url())


def _parsed(content: bytes | None) -> Receipt | None:
    with contextlib.suppress(ValueError):
        receipt = json.loads(content or b"")
        if isinstance(receipt, dict) and "outputs" in receipt:
            return cast(Receipt, receipt)
    return None


def digest(value: object) -> str:
    """Returns the identity of a step: a hash of the plain data that decides its outputs."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def shard_key(number: int) -> str:
    return f"shard-{number}"
