"""All that a backend needs. docs/backends.md has the reference.

A package adds an engine by naming a Backend subclass in the `stoker.backends` entry-point group.
"""

from launcher.backend import require
from launcher.backend.api import EXTENSIONS, Api, PoolingApi, TokenRoutes
from launcher.backend.arguments import EngineArguments, Overrides
from launcher.backend.conda import install_conda
from launcher.backend.installs import finished_installs, install_once
from launcher.backend.job import (
    BYTES_PER_QUANTIZED_VALUE,
    Change,
    ConversionCost,
    Environment,
    Job,
    Memory,
    Pace,
    Setup,
    Speculation,
)
from launcher.backend.knobs import Knob, thread_counts
from launcher.backend.parallelism import Layout, divides_experts, tensor_parallel_objection
from launcher.backend.protocol import Backend, ContextLimit, Converter, Install, Launch, Needs, Site, Support
from launcher.backend.python.installer import download_source, make_venv
from launcher.backend.python.needs import PythonNeeds
from launcher.backend.python.pins import pins_of
from launcher.backend.swapping import (
    Conversation,
    Conversations,
    EngineCall,
    EngineRefusal,
    Sleep,
    keeps_conversations,
    may_be_unloaded,
)
from launcher.chat_formats.reasoning_parser import Markers, ReasoningParser, markers_of
from launcher.config import Dtype, Settings, Task, as_dtype
from launcher.errors import StokerError
from launcher.files import decode, digest, slug, write_atomically
from launcher.flags import options
from launcher.hardware.ascend import ascend_folders, with_ascend_variables
from launcher.hardware.machine import Device, DeviceKind, Machine
from launcher.hardware.toolkit import find_nvcc
from launcher.models.answer_rules import GGUF_SAMPLING_KEYS, AnswerRules, read_answer_rules
from launcher.models.chat_templates import template_for
from launcher.models.formats.gguf_task import GgufTask
from launcher.models.formats.schemes import cache_scheme, main_scheme
from launcher.models.formats.tensors import Tensor, list_tensors
from launcher.models.model import LayerCache, Model, RecurrentState
from launcher.models.pooling import Dense, Pooling
from launcher.models.quantization import Matrix, Scheme
from launcher.models.templates.prompt import PromptTemplate, TemplateRefusal
from launcher.process.kept import worker_command
from launcher.process.probe import command_output
from launcher.process.task import run_task
from launcher.units import GIB, MIB, Version, dotted, parse_version, size
from launcher.workspace import Workspace, in_use

__all__ = [
    "BYTES_PER_QUANTIZED_VALUE",
    "EXTENSIONS",
    "GGUF_SAMPLING_KEYS",
    "GIB",
    "MIB",
    "AnswerRules",
    "Api",
    "Backend",
    "Change",
    "ContextLimit",
    "Conversation",
    "Conversations",
    "ConversionCost",
    "Converter",
    "Dense",
    "Device",
    "DeviceKind",
    "Dtype",
    "EngineArguments",
    "EngineCall",
    "EngineRefusal",
    "Environment",
    "GgufTask",
    "Install",
    "Job",
    "Knob",
    "Launch",
    "LayerCache",
    "Layout",
    "Machine",
    "Markers",
    "Matrix",
    "Memory",
    "Model",
    "Needs",
    "Overrides",
    "Pace",
    "Pooling",
    "PoolingApi",
    "PromptTemplate",
    "PythonNeeds",
    "ReasoningParser",
    "RecurrentState",
    "Scheme",
    "Settings",
    "Setup",
    "Site",
    "Sleep",
    "Speculation",
    "StokerError",
    "Support",
    "Task",
    "TemplateRefusal",
    "Tensor",
    "TokenRoutes",
    "Version",
    "Workspace",
    "as_dtype",
    "ascend_folders",
    "cache_scheme",
    "command_output",
    "decode",
    "digest",
    "divides_experts",
    "dotted",
    "download_source",
    "find_nvcc",
    "finished_installs",
    "in_use",
    "install_conda",
    "install_once",
    "keeps_conversations",
    "list_tensors",
    "main_scheme",
    "make_venv",
    "markers_of",
    "may_be_unloaded",
    "options",
    "parse_version",
    "pins_of",
    "read_answer_rules",
    "require",
    "run_task",
    "size",
    "slug",
    "template_for",
    "tensor_parallel_objection",
    "thread_counts",
    "with_ascend_variables",
    "worker_command",
    "write_atomically",
]  # fmt: skip
