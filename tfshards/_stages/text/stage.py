"""The stages that turn text into ids: as a stream of documents, or as columns of rows."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from tfshards._base import log
from tfshards._base.choices import EngineName, SpecialTokens
from tfshards._base.errors import InputError, OptionError, check_choice
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow import flow as flows
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Flow
from tfshards._flow.members import divisions
from tfshards._flow.needs import Needs, holding
from tfshards._format.columns import Column, Ragged, flatten
from tfshards._format.schema import Field
from tfshards._inputs.skipped import Skipped
from tfshards._sources.text.keys import missing_key
from tfshards._sources.text.plain import LongText
from tfshards._stages.keys import Keys, key_of
from tfshards._stages.text.cuts import Cut, Cutter
from tfshards._stages.text.documents import Documents, gathered
from tfshards._stages.text.encoder import Encoder, Joiner, TypedSpecials
from tfshards._stages.text.engine import prepare
from tfshards._storage import storage
from tfshards._tokenizers import fast
from tfshards._tokenizers.files import TokenizerFile
from tfshards._tokenizers.frames import choose_bos, choose_eos, frame_of


class Tokenize(Stage):
    """Makes a document of each record's text. `tfshards.tokenize` describes the arguments."""

    def __init__(
        self,
        tokenizer: storage.PathLike,
        *,
        text_key: str = "text",
        bos: str | None,
        eos: str | None,
        special_tokens: str = "match",
        engine: EngineName = "auto",
        whole_documents: bool = False,
    ) -> None:
        check_choice("special_tokens", special_tokens, SpecialTokens)
        file = TokenizerFile.find(tokenizer)
        reference = file.load(match_special=special_tokens == "match")
        bos_id, eos_id = choose_bos(bos, file, reference), choose_eos(eos, file, reference)
        chosen = fast.choose_engine(engine, reference)
        joiner, ends = Joiner.find(reference), {"bos_id": bos_id, "eos_id": eos_id}
        before, after = ([] if each is None else [each] for each in (bos_id, eos_id))
        self._encoder = Encoder(chosen, joiner, before, after, TypedSpecials(reference))
        self._cutter = Cutter.of(reference, chosen, whole_documents=whole_documents)
        self._text_key, self._block_size = text_key, flows.BLOCK_SIZE
        self._about, self._max_id = file.describe() | ends, reference.max_id
        self.settings = Settings(
            lasting={"tokenizer_sha256": file.sha256, **ends, "special_tokens": special_tokens},
            division={"whole_documents": whole_documents},
            software=reference.software,
            files=file.kept,
        )
        self.needs = Needs((holding(text_key),), (self._check_columns,), find_cut=self._find_cut)

    @property
    def keys(self) -> Keys:
        """The default keys for a holdout, which are the texts."""
        return Keys(self._text_key, self._keys)

    def _keys(self, batch: Batch) -> list[bytes | None]:
        texts = batch.column(self._text_key)
        return [key_of(t) if t and isinstance(t, str | bytes | LongText) else None for t in texts]

    def _check_columns(self, name: str, types: dict[str, str]) -> None:
        if (key := self._text_key) not in types:
            if any(types.get(outer, "text") != "text" for outer, _ in divisions(key)):
                return  # The rows will show whether that column has the member.
            holds_text = {column: kind == "text" for column, kind in types.items()}
            raise InputError(f"{name}: {missing_key(key, 'column', holds_text)}")
        if types[key] != "text":
            raise InputError(
                f'{name}: the column "{key}" holds {types[key]}, not text. '
                f"Name another with --text_key, or a member of it, as in {key}/body."
            )

    def _find_cut(self, text: str, start: int) -> tuple[int, Cut] | None:
        return self._cutter.find(text, start + self._cutter.window)

    def apply(self, flow: Flow, job: Job) -> Flow:
        prepare(self._encoder.engine, job)
        cut = flow.then(Documents(self._text_key, self._cutter, self._block_size, flow.bad_rows))
        # No long text is left, so the encoding can be shared among the workers.
        return dataclasses.replace(cut, early=None).then(
            self._encoded, tokenizer=self._about, max_id=self._max_id, noun="document"
        )

    def _encoded(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for batch in gathered(batches, self._block_size):
            yield self._encoder.documents(batch, skipped)


class TokenizeColumns(Stage):
    """Replaces the text of some columns with the ids that a model's own code would give it."""

    def __init__(
        self, names: Sequence[str], tokenizer: storage.PathLike | None, engine: EngineName
    ) -> None:
        check_choice("engine", engine, EngineName)
        self._names = list(names)
        if names and tokenizer is None:
            raise OptionError("--tokenize needs --tokenizer, such as --tokenizer=gpt2.")
        if tokenizer is None:
            return
        if not names:
            log.warning("--tokenizer has no effect, since --tokenize names no column.")
            return
        reference = (file := TokenizerFile.find(tokenizer)).load()
        chosen, joiner = fast.choose_engine(engine, reference), Joiner.find(reference)
        self._encoder = Encoder(chosen, joiner, *frame_of(reference), TypedSpecials(reference))
        self._about = file.describe() | {"fields": self._names}
        lasting = {"tokenizer_sha256": file.sha256}
        self.settings = Settings(lasting=lasting, software=reference.software, files=file.kept)

    def apply(self, flow: Flow, job: Job) -> Flow:
        if not self._names:
            return flow
        prepare(self._encoder.engine, job)
        schema = (flow.content.schema or {}) | dict.fromkeys(self._names, Field("int32", (-1,)))
        return flow.then(self._encoded, schema=schema, tokenizer=self._about)

    def _encoded(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for batch in (batch for batch in batches if batch.count):
            ids = {name: self._ids(batch.columns[name], skipped) for name in self._names}
            yield batch.with_columns(batch.columns | ids)

    def _ids(self, column: Column, skipped: Skipped) -> Ragged:
        ids, splits = self._encoder.texts([t.decode() for t in flatten(column).values], skipped)
        return Ragged(ids.astype(np.int32), splits)
