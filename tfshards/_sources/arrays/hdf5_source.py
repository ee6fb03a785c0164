"""The source of HDF5 files, as they are or in a preset's layout."""

from collections.abc import Sequence
from typing import Any

from tfshards._base.choices import Hdf5Preset, MatlabRows
from tfshards._base.errors import OptionError, as_names, check_choice, check_int
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.flow import Flow
from tfshards._inputs.files import Inputs, find_files
from tfshards._sources.arrays import bert, hdf5


class Hdf5Files(Source):
    """`tfshards.import_hdf5` describes the arguments. `widths` are those of BERT's rows."""

    def __init__(
        self,
        inputs: Inputs,
        columns: Sequence[str],
        preset: str | None,
        split: str | None,
        matlab_rows: str,
        **widths: int | None,
    ) -> None:
        self._inputs, self._preset, self._split = inputs, preset, split
        self._names = [name.strip("/") for name in as_names("columns", columns)]
        self._widths = {name: check_int(name, n, 1) for name, n in widths.items() if n is not None}
        if preset is None and self._widths:
            raise OptionError(f"{' and '.join(self._widths)} only go with --preset=bert.")
        if preset is not None:
            check_choice("preset", preset, Hdf5Preset)
            if self._names:
                raise OptionError("--preset=bert chooses its own columns. Drop --columns.")
        check_choice("matlab_rows", matlab_rows, MatlabRows)
        self._matlab_rows = matlab_rows
        options: dict[str, Any] = {"columns": self._names, **self._widths}
        if matlab_rows != "first":
            options["matlab_rows"] = matlab_rows
        self.settings = Settings(lasting={"preset": preset}, options=options)

    def open(self, job: Job) -> Flow:
        search = {"out_dir": job.out_dir, "suffixes": hdf5.SUFFIXES, "split": self._split}
        job.reads(files := job.new_among(find_files(self._inputs, job.skipped, **search)))
        if self._preset is None:
            tables = [
                hdf5.open_table(file, self._names, job.skipped, self._matlab_rows) for file in files
            ]
            hdf5.check_alike(tables)
            return hdf5.flow_of(tables)
        tables = [bert.open_table(file, job.skipped) for file in files]
        widths = map(self._widths.get, ("max_seq_length", "max_predictions"))
        return bert.flow_of(tables, bert.checked_schema(tables, *widths))
