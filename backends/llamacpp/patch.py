"""What Stoker adds to the pinned source: the files of native/, and the calls to them."""

import shutil
from pathlib import Path

REVISION = "p1"  # in the install's name; raise it when native/ or the edits change what is built
NATIVE = Path(__file__).with_name("native")
QUICK_BUILD = NATIVE / "quick_build.cmake"
# Each place in a file, and what stands there afterwards; {} is the place itself.
SCHEDULING = {
    "bool try_clear_idle_slots() {": (
        '\n#include "scheduling.inc"\n{} if (stoker_clear_oldest_slot()) return true;'
    ),
    "slot_sched.select(get_slot_infos(), task, get_task_lora(task))": "stoker_select_slot(task)",
    "void pre_decode() {": "{} stoker_share_prefixes();",
    "// check if this is a child slot": "if (stoker_slots[slot.id].is_waiting) return; {}",
    "slot.get_n_draft_max()": "std::min({}, stoker_draft_limit())",
}
# Upstream's two functions get new names, and ours take their place.
FREE_CORES = {
    "static thread_ret_t ggml_graph_compute_thread(": (
        '#include "free_cores.inc"\nstatic thread_ret_t stoker_compute_thread('
    ),
    "enum ggml_status ggml_graph_compute(": "static enum ggml_status stoker_compute(",
}
LOOKUP = {
    "struct common_speculative_impl_ngram_simple :": '#include "lookup.inc"\n{}',
    "common_ngram_simple_draft(": "stoker_look_up(",
}
SHORTEST_MATCH = {"common_params_speculative_ngram_map ngram_simple": "{} = {{4}}"}
# Upstream builds its two variants for Arm's matrix extension unasked, which GCC knows only from 14 on.
SME_IF_KNOWN = {
    "ggml_add_cpu_backend_variant(armv9.2_1 ": (
        "check_cxx_compiler_flag(-march=armv9.2-a+sme STOKER_KNOWS_SME)\nif (STOKER_KNOWS_SME)\n{}"
    ),
    'elseif (CMAKE_SYSTEM_NAME MATCHES "Android")\n            # Android-specific': "endif()\n{}",
}
EDITS = {
    "ggml/src/CMakeLists.txt": SME_IF_KNOWN,
    "tools/server/server-context.cpp": SCHEDULING,
    "ggml/src/ggml-cpu/ggml-cpu.c": FREE_CORES,
    "common/speculative.cpp": LOOKUP,
    "common/common.h": SHORTEST_MATCH,
}


def patched_copy(tree: Path, copy: Path) -> Path:
    shutil.copytree(tree, copy)
    for name, edits in EDITS.items():
        source = copy / name
        text = source.read_text(encoding="utf-8")
        for place, edit in edits.items():
            before, after = text.split(place)  # The source is pinned, and has each place once.
            text = before + edit.format(place) + after
        source.write_text(text, encoding="utf-8")
        for addition in NATIVE.glob("*.inc"):
            shutil.copy(addition, source.parent)
    return copy
