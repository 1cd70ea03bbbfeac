"""The models and machines that a release's stored files are about. tests/release records and tests with the same."""

import json
import shutil
import struct

from support.models import SEVENTY_B, with_random_weights, write_model

# The path of the Hub cache is part of several keys. This one is the same text in every working folder.
HUB_CACHE = "/proc/self/cwd/hub-cache"
PARTIAL = "hub-cache/models--org--partial/stoker-partial-1"
PART_BYTES = 256 * 2**20
VULKAN_MACHINE = (
    'cores = 4\nmemory = "16 GiB"\n[[accelerator]]\nkind = "vulkan"\nname = "Arc"\nmemory = "8 GiB"\n'
)


def publish_tiny(hub, folder, repo="org/tiny", mebibytes=1):
    """It has no chat template, so it is served from a prepared copy."""
    hub.repos[repo] = with_random_weights(
        write_model(folder / "published" / repo, chat_template=None), mebibytes
    )
    return hub.repos[repo]


def publish_large(hub, folder):
    """A model that needs quantising on one card, and its owner's quantised copy."""
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4}, "torch_dtype": "float16"}
    hub.repos["org/large"] = write_model(folder / "published/org/large", **SEVENTY_B)
    hub.repos["org/large-awq"] = write_model(folder / "published/org/large-awq", **SEVENTY_B | awq)
    hub.tags["org/large-awq"] = ["base_model:quantized:org/large"]


def received_parts(progress, weights):
    """Yields the offset and the bytes of each part that a progress file counts as received."""
    with open(weights, "rb") as file:
        for number, (count,) in enumerate(struct.iter_unpack("<Q", progress.read_bytes())):
            yield file.seek(number * PART_BYTES), file.read(count)


def pretend_installed(folder, record):
    """An engine's folder with this record, and an empty file for its program."""
    executable = folder / json.loads(record.read_text())["executable"]
    executable.parent.mkdir(parents=True)
    executable.touch()
    shutil.copy(record, folder / "stoker-environment.json")
