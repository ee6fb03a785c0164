# The public names. `__init__.py` reads this file, and imports each name when it is first used.

import tfshards.keras
import tfshards.numpy
import tfshards.torch  # noqa: F401

from . import memory as memory
from ._base.errors import DatasetError as DatasetError
from ._base.errors import Error as Error
from ._base.errors import InputError as InputError
from ._base.errors import MissingExtraError as MissingExtraError
from ._base.errors import OptionError as OptionError
from ._base.errors import RangeError as RangeError
from ._base.errors import StorageError as StorageError
from ._base.errors import UserCodeError as UserCodeError
from ._base.errors import WorkerError as WorkerError
from ._collaters.masked_lm import masked_lm_collater as masked_lm_collater
from ._collaters.padding import pad_collater as pad_collater
from ._commands.adopt import adopt as adopt
from ._commands.convert import convert as convert
from ._commands.dedup import dedup as dedup
from ._commands.export import export as export
from ._commands.find import find as find
from ._commands.head import head as head
from ._commands.import_datastore import import_datastore as import_datastore
from ._commands.import_files import import_files as import_files
from ._commands.import_hdf5 import import_hdf5 as import_hdf5
from ._commands.import_memmap import import_memmap as import_memmap
from ._commands.import_table import import_table as import_table
from ._commands.import_tokens import import_tokens as import_tokens
from ._commands.inspect import inspect as inspect
from ._commands.overlap import overlap as overlap
from ._commands.pack import pack as pack
from ._commands.query import query as query
from ._commands.reshard import reshard as reshard
from ._commands.select import select as select
from ._commands.split import split as split
from ._commands.tokenize import tokenize as tokenize
from ._commands.tokenize_chat import tokenize_chat as tokenize_chat
from ._commands.trace import trace as trace
from ._commands.verify import verify as verify
from ._commands.write import write as write
from ._commands.write import write_tasks as write_tasks
from ._data.batches import eval_batches as eval_batches
from ._data.batches import train_batches as train_batches
from ._data.read import read as read
from ._format.dataset import Dataset as Dataset
from ._format.dataset import open as open
from ._format.schema import Field as Field
from ._format.selection import Selection as Selection
from ._plan.plan import Plan as Plan

__version__: str
