"""A tokenizer's folder, against `AutoTokenizer`."""

import json
import shutil

import pytest
import transformers
from huggingface_hub import hf_hub_download

import tfshards

TEXT = "ask<|tool|>now <pad> a  <think> b<extra> the cat"


@pytest.mark.parametrize("name", ["gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"])
@pytest.mark.parametrize(
    "config",
    [
        {
            "added_tokens_decoder": {
                "60001": {"content": "<think>", "lstrip": True},
                "60000": {"content": "<|tool|>", "special": True},
                "9": {"content": "at"},
            }
        },
        {"pad_token": "<pad>", "additional_special_tokens": ["<extra>", "<|tool|>"]},
    ],
)
def test_tokens_that_only_the_config_adds(name, config, tmp_path, out):
    shutil.copy(hf_hub_download(name, "tokenizer.json"), tmp_path)
    config = config | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT, add_special_tokens=False)
    data = tfshards.tokenize(iter([TEXT]), out, tokenizer=tmp_path, bos=None, eos=None, workers=1)
    assert data.tokens().tolist() == expected["input_ids"]


def test_datasets_loads_an_export(text, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    files = tfshards.export(text, tmp_path / "parquet", to="parquet")
    rows = datasets.Dataset.from_parquet(list(files), cache_dir=str(tmp_path / "cache"))
    assert (len(rows), rows[7]["input_ids"]) == (2000, text.document(7).tolist())
    label = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features({"y": label, "tags": datasets.Sequence(label)})
    own = datasets.Dataset.from_dict({"y": [1], "tags": [[0, 1]]}, features)
    own.to_parquet(tmp_path / "labels.parquet")
    data = tfshards.import_table(tmp_path / "labels.parquet", tmp_path / "labels", workers=1)
    files = tfshards.export(data, tmp_path / "again", to="parquet")
    back = datasets.Dataset.from_parquet(list(files), cache_dir=str(tmp_path / "cache"))
    assert back.features == features
