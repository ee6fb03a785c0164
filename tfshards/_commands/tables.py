"""What `import-table` and `import-files` share: finding a schema, and then writing the rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tfshards._base import log
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import RowOptions
from tfshards._build.recipe import make_recipe
from tfshards._build.row_writer import write_rows
from tfshards._build.runner import Runner
from tfshards._build.survey import surveyed
from tfshards._format.dataset import Dataset
from tfshards._format.schema import describe
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.watching import unchanged
from tfshards._sources.records.streams import KnownFile
from tfshards._sources.tables import survey
from tfshards._sources.tables.reader import TableReader
from tfshards._tokenizers.files import TokenizerFile


def write_table(
    command: str,
    reader: TableReader,
    known: Sequence[KnownFile],
    out_dir: str,
    write: RowOptions,
    skipped: Skipped,
    tokenizer: TokenizerFile | None = None,
    software: dict[str, str] | None = None,
) -> Dataset:
    files = [each.file for each in known]
    if base := Base.of(out_dir, write, command):
        if not (new := set(files := base.new_among(files))):
            return base.as_it_is()
        known = [each for each in known if each.file in new]
    with unchanged(files):
        surveys = reader.surveys(known, driver_reads=write.runner == "local")
        found = surveyed(Runner(write, out_dir), surveys, survey.merged)
    schema = survey.schema_of(found, reader.options, skipped, base.manifest.schema if base else {})
    reader = dataclasses.replace(reader, options=reader.options.keyed(schema))
    # A shuffle's order depends on the tasks, so those must be the same under every runner.
    driver_reads = write.runner == "local" and write.seed is None
    source, schema = reader.rows(known, schema, skipped, driver_reads=driver_reads)
    log.info(f"The columns are {describe(schema):.2000}.")
    about: dict[str, Any] | None = None
    settings = reader.options.recipe() | write._recipe()
    if tokenizer:
        about = tokenizer.describe() | {"fields": list(reader.options.tokenize)}
        settings["tokenizer_sha256"] = tokenizer.sha256
    job = Job(
        out_dir,
        write,
        make_recipe(command, settings, files),
        software or {},
        tokenizer.kept if tokenizer else {},
        task_options={"runner": write.runner} if reader.splitter.few_large_streams(known) else {},
        inputs=files,
        base=base,
    )
    classes = survey.class_names(found, schema)
    return write_rows(job, source, schema, tokenizer=about, class_names=classes, noun="row")
