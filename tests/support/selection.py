"""Which tests only `scripts/test --all` runs, and which files start first.

The default run keeps the scripted engine, and one server of transformers and of llama.cpp for each subject.
"""

# A test that names one of these fixtures needs a rig, or an install besides transformers and our build of llama.cpp.
RIGS = {
    "podman",
    "api_server",
    "node",
    "prometheus",
    "old_engine_python",
    "ready_server",
    "lmdeploy_python",
    "mii_python",
}

# For each file, parts of the names of its tests. A name includes its parameters.
EVERY_TEST = "test_"
ONLY_WITH_ALL = {
    # Installs, and contracts with the engines' real packages.
    "backend/test_environments.py": [
        "test_an_interrupted_install",
        "test_the_package_serves",
        "without_venv",
    ],
    "backend/test_outside_backend.py": ["test_it_installs_its_own_engine"],
    "backends/test_contracts.py": [EVERY_TEST],
    "backends/test_vllm_contracts.py": [EVERY_TEST],
    "backends/test_hardware_check.py": ["test_it_measures_each", "test_a_wrong_answer", "test_the_kit"],
    "backends/test_kernel_tables.py": [EVERY_TEST],
    "backends/test_vllm_plugin.py": [EVERY_TEST],
    "models/test_local_models.py": ["the_real_ollama"],
    "models/test_modelfile.py": ["the_real_ollama"],
    "diagnosis/test_damaged_models.py": ["test_vllm", "test_the_real_ollama", "test_the_converter"],
    "provisioning/test_merging.py": [EVERY_TEST],
    "process/test_locks.py": ["test_killed_mid_build", "test_a_live_build"],
    # Deployments.
    "deploy/test_monitoring.py": [EVERY_TEST],
    "deploy/test_services.py": ["test_systemd_accepts", "test_compose_accepts"],
    # The other engines. These two files run every test on transformers and llama.cpp too.
    "backends/test_conformance.py": [
        *("vllm", "lmdeploy", "mii", "tgi", "mindie", "house", "llamacpp_"),
        "test_a_container",
    ],
    "differential/test_architectures.py": ["test_the_table_of_lost_keys"],
    "differential/test_same_requests.py": ["[vllm", "[lmdeploy", "[mii"],
    "gateway/test_coding_agents.py": [EVERY_TEST],
    "gateway/test_ollama_peer.py": [EVERY_TEST],
    "gateway/test_schemas.py": ["[vllm", "[lmdeploy", "[mii", "[llamacpp_"],
    "gateway/test_agents.py": ["[vllm", "[lmdeploy", "[mii", "[llamacpp_"],
    # Further starts and conversions of real models.
    "backends/test_llamacpp.py": [
        "distilgpt2",
        "ready_server",
        "test_a_disk_that_fills",
        "without_its_prediction_heads",
        "test_from_a_repository",
        "test_a_split_gguf",
        "[prose",
    ],
    "backends/test_llamacpp_fitting.py": [EVERY_TEST],
    "backends/test_llamacpp_formats.py": ["test_ollamas_gemma_3"],
    "differential/test_drafters.py": ["[heads", "[eagle3", "[dflash", "cannot_load", "vllm_guesses"],
    "backends/test_llamacpp_ready_speculation.py": ["heads_and_a_draft"],
    "differential/test_packed_weights.py": ["test_another_layout", "the_rest_in_8_bits"],
    "backends/test_llamacpp_preemption.py": ["ready_server"],
    "backends/test_llamacpp_speculation.py": ["test_a_draft_is_downloaded", "own_heads"],
    "backends/test_llamacpp_tasks.py": ["dense", "decoder", "test_a_converted_file"],
    "backends/test_transformers_engine.py": [
        "test_other_families",
        "test_sliding_windows",
        "own_number_of_threads",
        "test_a_stream_that_is_not_read",
        "test_a_broken_",
        "test_quantising_at_load",
        "test_16_bits",
        "test_a_vision_model",
    ],
    "backends/test_transformers_tasks.py": [
        "_token_",
        "every_mode",
        "encoder_decoder",
        "test_the_plan_covers",
    ],
    "backends/test_transformers_worker.py": ["test_the_plan_covers"],
    "models/test_missing_template.py": ["test_a_real_model"],
    "models/test_mistral.py": ["test_a_tiny_model", "as_vllm_reads", "test_a_vision_model"],
    "models/test_token_rerankers.py": [
        "vllm",
        "[classifier",
        "[mxbai",
        "[bge",
        "[cross-encoder",
        "test_a_gguf_file",
    ],
    "planning/test_published.py": ["test_the_copy_is_served", "test_an_original_that_is_cached"],
    "provisioning/test_conversion.py": [
        "test_old_4bit_lists",
        "in_the_old_layout",
        "test_a_hub_without_ranges",
    ],
    "backends/test_saved_conversations.py": [
        *("[gemma2", "[mamba", "[deepseek", "[ready_server"),
        *("test_an_image", "test_transformers_keeps_several", "test_a_draft"),
    ],
    "backends/test_key_caches.py": ["[vllm", "[llamacpp_ready", "attached", "without_batching"],
    "server/test_sleep.py": ["test_the_real_vllm"],
    "cli/test_chat.py": ["test_a_real_model_survives"],
    "tuning/test_tune.py": ["test_on_real_engines"],
    "server/test_retrieval.py": [EVERY_TEST],
    "server/test_sanity.py": ["test_a_damaged_copy"],
    "gateway/test_clients.py": ["[transformers"],
    # Large files, long waits for a slow Hub, long sweeps, and faults at random moments.
    "planning/test_founding_cases.py": ["test_2080_ti"],
    "planning/test_small_gpus.py": ["test_every_refusal_for_memory"],
    "provisioning/test_download.py": [
        "test_a_mirror_without_ranges",
        "test_a_busy_hub",
        "test_a_half_cached_model",
    ],
    "server/test_supervision.py": ["test_random_faults"],
}

# A worker takes a whole file at a time. With the long ones first, both workers end together.
LONGEST_FILES = [
    "backends/test_conformance.py",
    "deploy/test_cluster.py",
    "gateway/test_agents.py",
    "backends/test_hardware_check.py",
    "backends/test_transformers_engine.py",
    "backends/test_llamacpp.py",
    "server/test_supervision.py",
]


def runs_only_with_all(file, name, fixtures):
    return bool(RIGS & set(fixtures)) or any(part in name for part in ONLY_WITH_ALL.get(file, ()))


def place_in_queue(file):
    if file in LONGEST_FILES:
        return LONGEST_FILES.index(file)
    return len(LONGEST_FILES)
