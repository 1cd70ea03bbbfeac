// Members that Stoker adds to llama-server's server_context_impl; patch.py says where each is called.
//
// Upstream reuses only what a request's own slot holds, and gives a newcomer the slot of whichever conversation
// looks most like it. Here every slot can lend its prefix. In the unified cache that copies nothing.

static constexpr int STOKER_WORTH_WAITING = 32;  // tokens that a prompt must gain, to wait for another
static constexpr int STOKER_REPLY_OPENER  = 4;   // tokens at a prompt's end that the next turn may lack: <think>
static constexpr int STOKER_WORTH_SAVING  = 16;  // a slot goes to main memory if 1/16 of it is in no other slot
static constexpr int STOKER_STEP_DRAFTS   = 64;  // tokens, for all slots together

struct stoker_slot_state {
    int  id_task    = -1;
    int  n_prompt   = 0;
    bool is_waiting = false;
};
std::map<int, stoker_slot_state> stoker_slots;  // by slot id

// Shifting moves cells, under every slot that shares them. DeepSeek-V4 never has a unified cache.
bool stoker_shares() const {
    char architecture[64] = "";
    llama_model_meta_val_str(model_tgt, "general.architecture", architecture, sizeof(architecture));
    return params_base.kv_unified && !params_base.ctx_shift && params_base.n_cache_reuse == 0 &&
           params_base.lora_adapters.empty() && !string_starts_with(architecture, "deepseek4");
}

static bool stoker_is_plain(const server_task & task) {
    return task.type == SERVER_TASK_TYPE_COMPLETION && task.params.cache_prompt && task.id_slot == -1 &&
           !task.is_parent() && !task.is_child();
}

// The last token is always read again, for its logits.
static int stoker_common(const server_tokens & tokens, const server_task & task) {
    return std::min((int) tokens.get_common_prefix(task.tokens), task.n_tokens() - 1);
}

// A conversation gets its own slot back. Anything else gets an empty one, or else the one unused for longest.
server_slot_plan stoker_select_slot(server_task & task) {
    if (!stoker_shares()) {
        return slot_sched.select(get_slot_infos(), task, get_task_lora(task));
    }
    task.params.n_cache_reuse = 0;
    if (!stoker_is_plain(task)) {
        return slot_sched.select(get_slot_infos(), task, get_task_lora(task));
    }
    const auto free_slots = slot_sched.get_free_slots(get_slot_infos(), 1, -1);
    if (free_slots.empty()) {
        return {};
    }
    int id_own = -1, n_own = 0, n_any = 0;
    for (const auto & slot : slots) {
        const int n = stoker_common(slot.prompt.tokens, task);
        if (!slot.is_processing() && n > n_own && n + STOKER_REPLY_OPENER >= stoker_slots[slot.id].n_prompt) {
            id_own = slot.id;
            n_own  = n;
        }
        n_any = std::max(n_any, n);
    }
    if (prompt_cache) {
        for (const auto & saved : prompt_cache->states) {
            if (stoker_common(saved.prompt.tokens, task) >= n_any + STOKER_WORTH_WAITING) {
                return { free_slots[0], /* update_cache = */ true };
            }
        }
    }
    if (id_own == -1) {
        stoker_save(slots[free_slots[0]]);
    }
    return { id_own == -1 ? free_slots[0] : id_own, false };
}

// Makes room in a full cache. False if no idle slot holds anything.
bool stoker_clear_oldest_slot() {
    server_slot * oldest = nullptr;
    for (auto & slot : slots) {
        if (!slot.is_processing() && slot.prompt.n_tokens() > 0 && (!oldest || slot.t_last_used < oldest->t_last_used)) {
            oldest = &slot;
        }
    }
    if (!oldest || !params_base.kv_unified) {
        return false;
    }
    stoker_save(*oldest);
    oldest->prompt_clear();
    return true;
}

void stoker_save(const server_slot & slot) {
    int n_elsewhere = 0;
    for (const auto & other : slots) {
        if (&other != &slot) {
            n_elsewhere = std::max(n_elsewhere, (int) other.prompt.tokens.get_common_prefix(slot.prompt.tokens));
        }
    }
    const int n_alone = slot.prompt.n_tokens() - n_elsewhere;
    if (prompt_cache && n_alone * STOKER_WORTH_SAVING >= slot.prompt.n_tokens() && slot.prompt_save(*prompt_cache)) {
        prompt_cache->update();
    }
}

// Runs between steps, when the cache holds exactly the slots' tokens.
void stoker_share_prefixes() {
    std::vector<server_slot *> started;
    for (auto & slot : slots) {
        auto & state = stoker_slots[slot.id];
        if (slot.task && slot.task->id != state.id_task) {
            state = { slot.task->id, slot.task->n_tokens() };
        }
        state.is_waiting = false;
        if (slot.state == SLOT_STATE_STARTED && stoker_is_plain(*slot.task)) {
            started.push_back(&slot);
        }
    }
    if (started.empty() || !stoker_shares()) {
        return;
    }
    std::sort(started.begin(), started.end(), [](auto * a, auto * b) { return a->task->id < b->task->id; });
    for (auto * slot : started) {
        server_slot * source = slot;
        auto best = stoker_reuse(*slot, *slot->task);
        for (auto & other : slots) {
            if (const auto reuse = stoker_reuse(other, *slot->task); reuse.n_past > best.n_past) {
                source = &other;
                best   = reuse;
            }
        }
        stoker_start_from(*source, best, *slot);
        stoker_slots[slot->id].is_waiting = stoker_is_being_read(*slot);
    }
}

// What `source` can give a task. A window or a recurrent state may have moved on, to a checkpoint's cost.
server_prompt_reuse stoker_reuse(const server_slot & source, const server_task & task) const {
    const int n = stoker_common(source.prompt.tokens, task);
    if (n <= 0 || (source.task && source.task->type != SERVER_TASK_TYPE_COMPLETION)) {
        return {};
    }
    const auto pos_min = llama_memory_seq_pos_min(llama_get_memory(ctx_tgt), source.id);
    const auto reuse   = source.prompt.get_reuse(n, true, n_swa_reuse, pos_min);
    const bool is_own  = source.task.get() == &task;
    const bool is_at_its_end = source.state == SLOT_STATE_PROCESSING_PROMPT && n == source.prompt.n_tokens();
    return reuse.ckpt || is_own || is_at_its_end || stoker_rolls_back() ? reuse : server_prompt_reuse{};
}

bool stoker_rolls_back() const {
    return ctx_tgt_seq_rm_type == COMMON_CONTEXT_SEQ_RM_TYPE_PART &&
           (!ctx_dft || ctx_dft_seq_rm_type == COMMON_CONTEXT_SEQ_RM_TYPE_PART);
}

// Leaves the slot with the reused tokens alone, so that a waiting request holds no more than its own prompt.
void stoker_start_from(const server_slot & source, const server_prompt_reuse & reuse, server_slot & slot) {
    const bool is_lent = &source != &slot;
    if (reuse.n_past == 0) {
        slot.prompt_clear();
        return;
    }
    if (is_lent) {
        source.copy_prompt_to(slot);
    }
    const auto restore = [&](const common_prompt_checkpoint & from) {
        return from.load_tgt(ctx_tgt, slot.id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) &&
               from.load_dft(ctx_dft, slot.id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    };
    if (reuse.ckpt) {
        if (!restore(*reuse.ckpt)) {
            slot.prompt_clear();
            return;
        }
        common_speculative_set_state(spec.get(), slot.id, reuse.ckpt->data_spec);
    }
    slot.mem.seq_rm(slot.id, reuse.pos_next, -1);
    slot.prompt.tokens.keep_first(reuse.n_past);
    slot.prompt.checkpoints.remove_if([&](const auto & checkpoint) { return checkpoint->n_tokens > reuse.n_past; });
    if (is_lent && !reuse.ckpt && n_swa > 0) {
        // A shared cell is not freed when the window leaves it, so the slot takes a copy of its window.
        common_prompt_checkpoint window;
        window.update_tgt(ctx_tgt, slot.id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
        if (!window.load_tgt(ctx_tgt, slot.id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)) {
            slot.prompt_clear();
        }
    }
}

// Whether a slot that goes first is about to read much of what this one still lacks.
bool stoker_is_being_read(const server_slot & slot) {
    return std::any_of(slots.begin(), slots.end(), [&](const server_slot & other) {
        const bool is_earlier = other.state == SLOT_STATE_STARTED && other.task->id < slot.task->id;
        const bool reads = is_earlier || other.state == SLOT_STATE_PROCESSING_PROMPT;
        if (!reads || !stoker_is_plain(*other.task)) {
            return false;
        }
        const int n_have = std::max(slot.prompt.n_tokens(), other.prompt.n_tokens());
        const int n      = stoker_common(other.task->tokens, *slot.task);
        return n > n_have && n >= slot.prompt.n_tokens() + STOKER_WORTH_WAITING;
    });
}

// With many requests a step is no longer bound by memory, and guesses take the others' time.
int stoker_draft_limit() const {
    return STOKER_STEP_DRAFTS / std::count_if(slots.begin(), slots.end(), [](const server_slot & slot) {
        return slot.state == SLOT_STATE_GENERATING;
    });
}
