# The public names of `tfshards.memory`.

from .building import build_memory as build_memory
from .collaters import make_collater_fn as make_collater_fn
from .collaters import mention_collater as mention_collater
from .collaters import retrieval_collater as retrieval_collater
from .components import load_memory as load_memory
from .hashes import mention_hash as mention_hash
from .hashes import text_hash as text_hash
from .knn import KnnIndex as KnnIndex
from .knn import load_knn as load_knn
from .knn_building import build_knn as build_knn
from .making import check_passages as check_passages
from .making import make_passages as make_passages
from .sharded import load_sharded_array as load_sharded_array
from .sharded import save_sharded_array as save_sharded_array
from .table import MemoryTable as MemoryTable
