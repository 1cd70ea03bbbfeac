"""gpt-oss's vocabulary, which the openai-harmony library would download from OpenAI at every first start.

The model's own tokenizer.json holds the same tokens, so the library's cache is filled from that.
"""

import sys

from launcher.backend import Job, Site, command_output, worker_command

CACHE = "caches/harmony"  # under STOKER_HOME
CACHED_NAME = "fb374d419588a4632f3f557e76b4b70aebbca790"  # the SHA-1 of the address that it would ask
TIMEOUT = 120


def variables(job: Job) -> dict[str, str]:
    return {"TIKTOKEN_RS_CACHE_DIR": str(job.settings.home / CACHE)} if _is_needed(job) else {}


def supply_vocabulary(job: Job, site: Site) -> None:
    """Fill the library's cache. If the tokenizer has other tokens, the library downloads as usual."""
    cached = job.settings.home / CACHE / CACHED_NAME
    if _is_needed(job) and not cached.exists():
        worker = worker_command(sys.executable, "harmony_vocabulary")
        command_output(*worker, site.model / "tokenizer.json", cached, timeout=TIMEOUT)


def _is_needed(job: Job) -> bool:
    return job.model.text_type == "gpt_oss"
