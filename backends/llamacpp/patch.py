"""What Stoker adds to the pinned source: native/scheduling.inc, and the calls to it."""

import shutil
from pathlib import Path

REVISION = "p1"  # in the install's name; raise it when native/ or the edits change what is built
NATIVE = Path(__file__).with_name("native")
QUICK_BUILD = NATIVE / "quick_build.cmake"
SERVER = "tools/server/server-context.cpp"
# Each place in that file, and what stands there afterwards; {} is the place itself.
EDITS = {
    "bool try_clear_idle_slots() {": (
        '\n#include "scheduling.inc"\n{} if (stoker_clear_oldest_slot()) return true;'
    ),
    "slot_sched.select(get_slot_infos(), task, get_task_lora(task))": "stoker_select_slot(task)",
    "void pre_decode() {": "{} stoker_share_prefixes();",
    "// check if this is a child slot": "if (stoker_slots[slot.id].is_waiting) return; {}",
    "slot.get_n_draft_max()": "std::min({}, stoker_draft_limit(slot))",
}


def patched_copy(tree: Path, copy: Path) -> Path:
    shutil.copytree(tree, copy)
    server = copy / SERVER
    text = server.read_text(encoding="utf-8")
    for place, edit in EDITS.items():
        before, after = text.split(place)  # The source is pinned, and has each place once.
        text = before + edit.format(place) + after
    server.write_text(text, encoding="utf-8")
    shutil.copy(NATIVE / "scheduling.inc", server.parent)
    return copy
