"""The promises that every remote store keeps, through the real command."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support.commands import SERVE, eventually, in_process, is_alive, run, scripted
from support.loopback import FileHost
from support.models import overwrite, with_random_weights, write_adapter, write_gguf, write_model
from support.remote_stores import on, set_variables

pytestmark = pytest.mark.slow

WEIGHTS = "model.safetensors"
ONE_ENGINE = ("--backend", "transformers")
FOR_A_POD = ("--profile", "a100-80gb", "--image", "stoker:1")


@pytest.fixture
def model(tmp_path):
    return with_random_weights(write_model(tmp_path / "tiny"), 9)


def prepare(*arguments):
    answer = in_process("prepare", *arguments, *ONE_ENGINE)
    assert answer["ok"], answer
    return Path(answer["path"])


def assert_same_files(folder, original):
    names = sorted(file.name for file in original.iterdir())
    assert sorted(file.name for file in folder.iterdir()) == names
    assert [name for name in names if (folder / name).read_bytes() != (original / name).read_bytes()] == []


@on()
def test_a_plan_reads_only_headers_and_writes_nothing(remote, model, tmp_path):
    address = remote.publish("tiny", model)
    before = set(tmp_path.rglob("*"))
    plan = in_process("plan", address, *ONE_ENGINE)
    assert plan["download_bytes"] == sum(file.stat().st_size for file in model.iterdir())
    assert 0 < remote.line.bytes_sent < 2**18
    assert set(tmp_path.rglob("*")) == before
    assert in_process("plan", f"{address}-absent")["error"]["cause"] == "model-not-found"


@on()
def test_a_revision_stays_what_it_was_and_the_next_shares_its_files(remote, model, tmp_path):
    address = remote.publish("tiny", model)
    first = in_process("plan", address, *ONE_ENGINE)["model"]["revision"]
    pinned = prepare(address, "--revision", first)
    newer = shutil.copytree(model, tmp_path / "newer")
    (newer / "config.json").write_text((model / "config.json").read_text() + "\n")
    if remote.name == "az":  # Its ETag changes with every upload, also of the same bytes.
        (changed := tmp_path / "changed").mkdir()
        shutil.copy(newer / "config.json", changed)
    remote.publish("tiny", changed if remote.name == "az" else newer)
    assert in_process("plan", address, *ONE_ENGINE)["model"]["revision"] != first
    assert_same_files(prepare(address), newer)
    assert remote.line.downloaded.count(WEIGHTS) == 1
    assert prepare(address, "--revision", first) == pinned
    assert_same_files(pinned, model)
    shutil.rmtree(pinned)
    assert in_process("plan", address, "--revision", first)["error"]["cause"] == "model-not-found"


@pytest.mark.only_with_all
@on()
def test_killed_five_times_it_fetches_little_twice_and_leaves_nothing(remote, model, spawn):
    size = (with_random_weights(model, 280) / WEIGHTS).stat().st_size  # It is fetched in two parts.
    address = remote.publish("tiny", model)
    line = remote.line
    for number in range(5):
        line.is_holding.clear()
        line.hold_at = line.bytes_sent + int(0.4 * 0.6**number * size)
        launcher = spawn(
            SERVE, "prepare", address, *ONE_ENGINE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        assert line.is_holding.wait(120)
        family = psutil.Process(launcher.pid).children(recursive=True)
        for process in (launcher, *family):
            process.send_signal(signal.SIGKILL)
        eventually(lambda family=family: not any(map(is_alive, family)))
    line.hold_at = None
    assert in_process("plan", address, "--offline")["error"]["cause"] == "hub-unreachable"
    (entry,) = in_process("cache", "partial")["entries"]
    assert 0.7 * size < entry["bytes"] < size
    assert in_process("plan", address, *ONE_ENGINE)["download_bytes"] < 0.3 * size
    resumed = run("prepare", address, *ONE_ENGINE, "--json")
    assert "going on from" in resumed.err
    print(f"{remote.name} transferred {line.bytes_sent / size:.4f} times its size")
    assert size < line.bytes_sent < 1.2 * size
    assert_same_files(Path(resumed.json["path"]), model)
    assert in_process("cache", "partial")["entries"] == []


@on()
def test_a_bad_line_and_a_bad_disk_end_in_a_whole_model_that_needs_no_network(remote, model):
    address = remote.publish("tiny", model)
    remote.line.corrupt[WEIGHTS] = 1
    remote.server.refusals = [("tokenizer.json", 503, {})]
    folder = prepare(address)
    assert (remote.line.downloaded.count(WEIGHTS), remote.server.refusals) == (2, [])
    assert_same_files(folder, model)

    overwrite(folder / WEIGHTS, 2**20, b"damage")
    assert in_process("prepare", address, *ONE_ENGINE, "--offline")["error"]["cause"] == "weights-corrupt"
    (folder / "config.json").write_text("{")
    remote.line.cut_after = 2**22
    assert_same_files(prepare(address), model)

    remote.server.go_away()
    assert prepare(address) == prepare(address, "--offline") == folder
    (listed,) = in_process("list", *ONE_ENGINE)["models"]
    assert (listed["reference"], listed["store"], listed["fits"]) == (address, remote.name, True)
    assert in_process("plan", f"{address}-other")["error"]["cause"] == "hub-unreachable"


@on("modelscope", "s3")
def test_serve_cache_removes_a_download_only_by_name_and_when_it_is_not_served(remote, model, serve):
    server = serve(remote.publish("tiny", model), env=scripted())
    (entry,) = in_process("cache", "weights", "--clean")["entries"]
    assert (entry["bytes"] > 9 * 2**20, entry["in_use"], entry["removed"]) == (True, True, False)
    server.stop()
    in_process("cache", "--clean")
    assert len(in_process("list", *ONE_ENGINE)["models"]) == 1
    in_process("cache", entry["name"], "--clean")
    assert in_process("list", *ONE_ENGINE)["models"] == []


@on()
def test_it_gives_drafts_adapters_bases_and_gguf_files(remote, model, tmp_path):
    base = remote.publish("base", write_model(tmp_path / "base"))
    adapter = remote.publish("tuned", write_adapter(tmp_path / "tuned", "somewhere/else"))
    (files := tmp_path / "files").mkdir()
    write_gguf(files / "tiny-F16.gguf", 0.001)
    write_gguf(files / "other-BF16.gguf", 0.002)
    collection = remote.publish("files", files)

    merged = pod_of(adapter, "--base", base, *ONE_ENGINE)["initContainers"][0]["args"]
    assert (merged[1], value_of("--base", merged)) == (adapter, base)
    drafted = pod_of(base, "--draft", base, "--backend", "vllm")["initContainers"][0]["args"]
    assert value_of("--draft", drafted) == base
    assert value_of("--draft-revision", drafted) == value_of("--base-revision", merged)
    chosen = pod_of(f"{collection}:F16")["initContainers"][0]["args"][1]
    assert chosen == f"{collection}:tiny-F16.gguf"
    assert in_process("plan", chosen)["download_bytes"] == (files / "tiny-F16.gguf").stat().st_size


def pod_of(*arguments):
    answer = in_process("k8s", *arguments, *FOR_A_POD)
    assert answer["ok"], answer
    deployment = next(each for each in answer["manifests"] if each["kind"] == "Deployment")
    return deployment["spec"]["template"]["spec"]


def value_of(flag, arguments):
    return arguments[arguments.index(flag) + 1]


@on()
def test_a_pod_downloads_the_model_with_only_what_its_manifests_give_it(remote, model, monkeypatch):
    address = remote.publish("tiny", model)
    (container,) = pod_of(address, *ONE_ENGINE)["initContainers"]
    create_secret = in_process("k8s", address, *ONE_ENGINE, *FOR_A_POD)["commands"][-1]
    # In place of kubectl, a function that prints what would go into the Secret.
    kubectl = (
        'kubectl() { shift 4; for each; do each=${each#*=}; echo "${each%%=*} $(cat "${each#*=}")"; done; }'
    )
    printed = subprocess.check_output(["bash", "-c", f"{kubectl}; {create_secret}"], text=True)
    secret = dict(line.split(" ") for line in printed.splitlines())
    for name in remote.place | remote.credentials:
        monkeypatch.delenv(name)
    for variable in container["env"]:
        value = variable.get("value") or secret.get(variable["valueFrom"]["secretKeyRef"]["key"])
        if value is not None:
            monkeypatch.setenv(variable["name"], value)
    assert any(remote.server.url in each.get("value", "") for each in container["env"])
    assert_same_files(Path(in_process(*container["args"])["path"]), model)


@on()
def test_a_service_reads_its_credentials_from_the_files_that_its_commands_write(remote, model, monkeypatch):
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    address = remote.publish("tiny", model)
    service = in_process("service", address, *ONE_ENGINE, "--user")
    for command in service["commands"]:
        if "printenv" in command:
            subprocess.run(["bash", "-c", command], check=True)
    for name in remote.place | remote.credentials:
        monkeypatch.delenv(name)
    lines = [
        line.partition("=")[2].strip('"') for line in service["text"].splitlines() if "Environment=" in line
    ]
    variables = dict(line.split("=", 1) for line in lines)
    assert remote.place.items() <= variables.items()
    set_variables(monkeypatch, variables)
    planned = run("plan", address, *ONE_ENGINE, "--json")  # The Hub's library reads HF_TOKEN_PATH only once.
    assert planned.json["ok"], planned.err


@on()
def test_no_credential_is_in_a_plan_a_log_an_error_or_a_command_line(remote, model, serve, home, monkeypatch):
    address = remote.publish("tiny", model)
    hidden = [*remote.credentials.values(), FileHost.SIGNATURE, "X-Amz-Signature", "sig=", "proxy-password"]
    set_variables(
        monkeypatch, {"HTTPS_PROXY": f"http://user:proxy-password@{remote.server.url.partition('//')[2]}"}
    )
    shown = [
        in_process("plan", address),
        in_process("k8s", address, *FOR_A_POD),
        in_process("service", address),
    ]

    remote.line.hold_at = remote.line.bytes_sent + 2**21
    remote.line.refusals = [("", 500, {})]
    downloading = serve(address, "-v", env=scripted(), wait=False)
    assert remote.line.is_holding.wait(120), downloading.log
    shown += [process.cmdline() for process in downloading.descendants]
    assert "launcher.provisioning.transfer" in str(shown)
    remote.line.hold_at = None
    downloading.stop()
    server = serve(address, "-v", env=scripted())
    shown += [
        downloading.log,
        server.log,
        server.ready,
        *(process.cmdline() for process in server.descendants),
    ]
    assert not set(remote.credentials) & set(server.engine.environ())
    server.stop()

    private = remote.publish("private", model)
    for name, value in remote.credentials.items():
        wrong = value[:5] + value[5:12][::-1] + value[12:]
        hidden.append(wrong)
        monkeypatch.setenv(name, wrong)
    denied = in_process("plan", private)
    assert denied["error"]["cause"] == "model-gated"
    remote.server.go_away()
    shown += [denied, run("plan", private).err]
    shown += [
        file.read_text(errors="replace")
        for file in home.rglob("*")
        if file.is_file() and file.stat().st_size < 2**20
    ]
    assert [secret for secret in hidden if secret in json.dumps(shown)] == []


@on("modelscope", "s3")
def test_smollm2_is_served(remote, smollm, engine_python, serve):
    flags = (remote.publish("SmolLM2-135M-Instruct", smollm), *ONE_ENGINE, "--engine-python", engine_python)
    server = serve(*flags)
    assert ("Paris" in server.answer(), WEIGHTS in remote.line.downloaded) == (True, True)
    assert "no usable hash" not in server.log
