"""The private names that tests use. They import them from here, so that moving code changes one file."""

# ruff: noqa: F401
from batchwire._loader import cursor
from batchwire._shared.columns import Column, Kind, object_array
from batchwire._shared.columns.to_arrow import arrow_field, to_arrow
from batchwire._shared.columns.to_numpy import to_numpy
from batchwire._shared.data.accept import REFUSALS
from batchwire._shared.data.dataset import choices_of
from batchwire._shared.data.rules import Rules
from batchwire._shared.data.shares import Rounds
from batchwire._shared.data_messages import data_to_message
from batchwire._shared.position import Position
from batchwire._shared.ranks import ranks_on_host
from batchwire._shared.user_code import dump_code
from batchwire._shared.version import PROTOCOL
from batchwire._shared.wire import SERVICE
from batchwire._transport import balancer
from batchwire_server import cli
from batchwire_server.base import allocator, counters, kernel, limits, machine
from batchwire_server.base.hashing import derive, scramble
from batchwire_server.base.kernel import compiled, varying
from batchwire_server.base.layout import Layout
from batchwire_server.base.lru import LRU
from batchwire_server.base.progress import Cancelled, Progress
from batchwire_server.base.rows import BadRows, RowContext
from batchwire_server.base.sizes import parse_size
from batchwire_server.base.threads import FairPool
from batchwire_server.cli.inspect.preview import ACROSS, CAPTION, CELL, GAP
from batchwire_server.config.loading import load
from batchwire_server.config.options import OPTIONS
from batchwire_server.discovery import manifest
from batchwire_server.discovery.inventory import WHOLE, Inventory
from batchwire_server.engine.cache import op_cache
from batchwire_server.engine.cache.blocks import BlockCache, BlockLoad
from batchwire_server.engine.cache.budget import Budget, Scratch
from batchwire_server.engine.cache.idle_streams import IDLE_S
from batchwire_server.engine.cache.spill import Spill
from batchwire_server.formats import FORMATS
from batchwire_server.formats.arrow import messages as arrow_messages
from batchwire_server.formats.jsonl import scanning as jsonl_scanning
from batchwire_server.formats.numpy import stored_array
from batchwire_server.formats.numpy.header import load_npy
from batchwire_server.formats.parquet import pages
from batchwire_server.formats.parquet.footer import Footer
from batchwire_server.formats.reader import OpenContext
from batchwire_server.formats.recordio import framing, reading
from batchwire_server.formats.webdataset import reading as webdataset_reading
from batchwire_server.ops.pipeline import Pipeline
from batchwire_server.ops.stage import OpInput
from batchwire_server.order import Stepping
from batchwire_server.order.v1.epoch import EpochOrder
from batchwire_server.order.v1.grain import choose_grain
from batchwire_server.order.v1.order import OrderV1
from batchwire_server.order.v1.steps import WalkSteps
from batchwire_server.python.process import Code
from batchwire_server.python.registry import CodeRegistry
from batchwire_server.python.worker import row_generators
from batchwire_server.python.worker.generator_search import Search
from batchwire_server.python.worker.schema import RowSchema, describe
from batchwire_server.python.worker.values import BadValue
from batchwire_server.selection.arithmetic import arithmetic_subset
from batchwire_server.selection.packing import fitting
from batchwire_server.selection.splitting import NamedShards, Side
from batchwire_server.storage import Access, File, Storage, braces
from batchwire_server.storage.cloud.azure import AzureStore
from batchwire_server.storage.globs import Glob, natural_order
from batchwire_server.storage.local import maps, mounts
from batchwire_server.storage.remote import answers, disk_cache
from batchwire_server.storage.remote import ranges as remote_ranges
from batchwire_server.storage.remote import store as retries
from batchwire_server.storage.remote.disk_cache import DiskCache
