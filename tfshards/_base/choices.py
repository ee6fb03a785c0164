"""The values that each of the public options with a fixed set of them can take."""

from typing import Literal

ArrayFormat = Literal["tfrecord", "npy"]
BadRows = Literal["fail", "skip"]
DatastorePreset = Literal["fp32", "fp16", "knn-transformers"]
EngineName = Literal["auto", "tokenizers", "gigatoken"]
ExportFormat = Literal["memmap", "npy", "hdf5", "parquet", "jsonl", "tfds", "dali"]
GcsClient = Literal["fsspec", "tensorflow"]
HashBits = Literal[32, 64]
Hdf5Preset = Literal["bert"]
MatlabRows = Literal["first", "last"]
OnCollision = Literal["miss", "first"]
Padding = Literal["zeros", "repeat", "none"]
Quoting = Literal["auto", "double", "none"]
RunnerName = Literal["local", "beam"]
ShuffleName = Literal["coarse", "fine", "full"]
SpecialTokens = Literal["match", "text"]
StoreAs = Literal["list", "bytes"]
TaskName = Literal["auto", "sft", "preference", "rated", "prompts"]
TooLong = Literal["fail", "truncate", "skip"]
TooLongToPack = Literal["fail", "split", "truncate", "skip"]
TrainOn = Literal["assistant", "last", "all"]
