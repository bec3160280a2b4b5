"""The public names that need Paddle. The package loads them at the first use of one."""

from .codecs.base import Codec
from .codecs.catalog import get_codec, register_codec
from .collectives.public import all_gather, all_reduce, reduce, reduce_scatter
from .comm.flags import all_ranks, any_rank
from .hooks.distributed import patch
from .serialization.state import pack, unpack
from .sync.data_parallel.wrapper import DataParallel
from .sync.grad_sync import GradSync
