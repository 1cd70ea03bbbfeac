"""The flags, routes and JSON fields that the manual of release 8506609 shows. Later releases only add to them."""

import pytest
from support.commands import flags_of, run, scripted
from support.models import write_model

EVERYWHERE = "--json --config --log-format --verbose -v"
MODEL = """--backend --base --base-revision --cache-bits --cache-tokens --chat-template --concurrency --context --devices
    --draft --draft-revision --dtype --force --from-source --image --name --no-speculation --nodes --offline --profile
    --quantize --revision --strict --task --trust-remote-code"""
PLAN = f"{MODEL} --engine-python --no-install"
WAITS = "--lock-timeout --stall-timeout"
SERVER = f"{WAITS} --allow-image-urls --allow-origin --drain-timeout --idle-unload --no-auth --start-timeout"
RUN = f"{PLAN} {SERVER} --api-key-file --attach --host --leader --node-rank --port"
FLAGS = {
    "run": f"{RUN} --detach",
    "plan": PLAN,
    "prepare": f"{PLAN} {WAITS} --out",
    "pull": f"{PLAN} {WAITS} --out",
    "list": "--backend --concurrency --context --devices --profile --strict",
    "install": f"{WAITS} --force --from-source --image --profile --quantize --trust-remote-code",
    "k8s": f"""{MODEL} {SERVER} --cache-claim --engine-image --max-replicas --model-claim --monitoring --namespace
        --node-selector --out --prometheus --replicas --secret""",
    "service": f"{RUN} --system --unit",
    "ps": "",
    "logs": "--follow -f",
    "stop": "--all",
    "chat": "--api-key-file --max-tokens --model --stall-timeout --system",
    "doctor": "--engine-python --profile --save-profile",
    "explain": "",
    "locks": "--clean",
    "guard": "--lock-timeout",
    "cache": "--clean",
    "profiles": "",
}

GET_ROUTES = "/livez /readyz /health /metrics /info /v1/models /v1/models/tiny"
POST_ROUTES = """/ /generate /generate_stream /tokenize /detokenize /rerank /v1/rerank /v1/chat/completions /v1/completions
    /v1/embeddings /v1/responses /v1/responses/input_tokens /v1/messages /v1/messages/count_tokens"""

# For each place in a command's document, the fields of the object there. Of a list, the first item is looked at.
FIELDS = {
    "plan": """ok schema name task backend reason device devices nodes dtype quantization context concurrency cache_tokens
        data_parallel pipeline_parallel speed speculation cache_bits cpu_layers cpu_expert_layers command install pins
        download_bytes lacks fallbacks warnings advice conversion""",
    "plan.model": "name revision architecture parameters weight_bytes kv_bytes_per_token context format",
    "plan.memory": "weights kv_cache kv_cache_min overhead total available host shared_with_host",
    "plan.changes": "what from to why",
    "plan.rejected": "backend cause why for_other_devices",
    "refusal": "ok model rejected",
    "refusal.error": "cause message fix phase commands",
    "failure": "ok error evidence log",
    "ready": "ok url pid name engine_pid sanity plan",
    "ready.models": "name engine_pid sanity plan",
    "prepare": "ok name path draft_path changes",
    "prepare.models": "name path draft_path changes",
    "install": "ok backend path installed",
    "explain": "ok cause message evidence fix confirmed",
    "locks.locks": "path state pid removed",
    "doctor": "ok machine engines problems",
    "profiles": "ok profiles",
    "cache.entries": "kind name path bytes in_use removed",
    "ps.servers": "name url pid state backend engine_pid models",
    "logs": "ok log engine_log engine_logs ended",
    "stop.stopped": "name url pid state backend engine_pid",
    "service": "ok name path text notes commands",
    "k8s": "ok manifests notes commands plan",
}


def test_flags_remain():
    missing = {
        command: set(f"{EVERYWHERE} {flags}".split()) - flags_of(command) for command, flags in FLAGS.items()
    }
    assert not any(missing.values()), missing


def test_routes_remain(serve, tiny):
    server = serve(tiny, env=scripted())
    assert {server.status(route) for route in GET_ROUTES.split()} == {200}
    assert {server.request(route, {}).status for route in POST_ROUTES.split()} <= {200, 400, 422}


@pytest.mark.slow
def test_json_fields_remain(serve, tmp_path):
    model = write_model(tmp_path / "tiny", chat_template=None)
    (tmp_path / "builds/op").mkdir(parents=True)
    (tmp_path / "builds/op/lock").touch()

    def document(*arguments, **variables):
        return run(*arguments, "--json", env=variables, input="No space left on device").json

    documents = {
        "ready": serve(model, env=scripted()).ready,
        "plan": document("plan", model, "--profile", "rtx-3060-laptop"),
        "refusal": document("plan", model, "--profile", "t4", "--backend", "mindie"),
        "failure": document(model, "--port", "0", **scripted("crash")),
        "prepare": document("prepare", model, **scripted()),
        "install": document("install", "scripted", **scripted()),
        "explain": document("explain", "-"),
        "locks": document("locks", TORCH_EXTENSIONS_DIR=str(tmp_path / "builds")),
        "doctor": document("doctor", "--profile", "rtx-3060-laptop"),
        "service": document("service", model, **scripted()),
        "k8s": document("k8s", model, "--profile", "l4", "--image", "team/stoker:1"),
        **{command: document(command) for command in ("profiles", "cache", "ps", "logs", "stop")},
    }
    missing = {
        place: set(fields.split()) - set(look_up(documents, place)) for place, fields in FIELDS.items()
    }
    assert not any(missing.values()), missing


def look_up(node, place):
    for key in place.split("."):
        node = node[key]
        if isinstance(node, list):
            node = node[0]
    return node
