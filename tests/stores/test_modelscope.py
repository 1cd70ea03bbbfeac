"""ModelScope. Its own client is the judge of the stand-in, and writes the cache and the login that we read."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from modelscope_hub import HubApi, errors
from modelscope_hub.config import HubConfig
from stand_ins.modelscope_server import LONGEST_LISTING, ModelScope
from support.commands import in_process
from support.models import SEVENTY_B, overwrite, with_random_weights, write_adapter, write_model
from support.remote_stores import set_variables

from launcher.errors import StokerError
from launcher.stores.table import MODELSCOPE, parse_reference

NAME = "org/tiny-1.5"
MODEL = f"modelscope://{NAME}"
WEIGHTS = "model.safetensors"
ONE_ENGINE = ("--backend", "transformers")
slow = pytest.mark.slow


@pytest.fixture
def modelscope(nobody, hub, tmp_path, monkeypatch):
    with ModelScope(tmp_path / "modelscope") as server:
        server.repos[NAME] = with_random_weights(write_model(tmp_path / "tiny"), 2)
        set_variables(monkeypatch, hub.env | server.env)
        yield server


def their_client(token=None):
    return HubApi(config=HubConfig(token=token))  # Its default config reads the variables only once.


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def prepare(*arguments):
    answer = in_process("prepare", *arguments, *ONE_ENGINE)
    assert answer["ok"], answer
    return Path(answer["path"])


def test_its_own_client_accepts_the_stand_in(modelscope, tmp_path):
    modelscope.tags[NAME, "v1.0"] = write_model(tmp_path / "old")
    modelscope.tokens[NAME] = "ms-private"
    with pytest.raises(errors.PermissionDeniedError):
        their_client().list_repo_files(NAME, "model")
    api = their_client("ms-private")
    assert contents(api.download_repo(NAME, "model")) == contents(modelscope.repos[NAME])
    assert contents(api.download_repo(NAME, "model", revision="v1.0")) == contents(tmp_path / "old")
    assert [each["Revision"] for each in api.list_repo_revisions(NAME, "model")] == ["v1.0", "master"]
    assert [each.repo_id for each in api.list_repos("model", owner="org", search="tiny").items] == [NAME]
    with pytest.raises(errors.NotExistError):
        api.list_repo_files("org/absent", "model")
    assert modelscope.storage.downloaded == [WEIGHTS] * 2


@slow
def test_a_listing_that_is_cut_or_denied_by_mistake_is_whole_for_both_clients(modelscope):
    folder = modelscope.repos[NAME]
    for number in range(LONGEST_LISTING):  # They come before config.json.
        sample = folder / f"assets/{number % 2}/{number}.wav"
        sample.parent.mkdir(parents=True, exist_ok=True)
        sample.touch()
    theirs = {
        each.path: each.sha256
        for each in their_client().list_repo_files(NAME, "model")
        if each.type != "tree"
    }
    modelscope.refusals = [("/repo/files", 403, {}), ("Root=assets/1", 403, {})]
    _, ours = MODELSCOPE.connect().list_files(NAME, "master")
    assert {path: file.checksum for path, file in ours.items()} == theirs
    assert (set(ours), modelscope.refusals) == (set(contents(folder)), [])


@slow
@pytest.mark.parametrize("layout", ["now", "hub/models", "models"])
def test_what_its_client_fetched_is_served_without_a_download_and_never_changed(modelscope, layout, tmp_path):
    cache = Path(modelscope.env["MODELSCOPE_CACHE"])
    theirs = Path(their_client().download_repo(NAME, "model"))
    if layout != "now":
        theirs = Path(shutil.move(theirs, tmp_path / "moved"))
        shutil.rmtree(cache / "models")
        (cache / layout / "org").mkdir(parents=True)
        theirs = theirs.rename(cache / layout / "org/tiny-1___5")
        assert Path(their_client().download_repo(NAME, "model", local_files_only=True)) == theirs
    before = contents(theirs)
    assert prepare(MODEL, "--offline") == theirs
    (listed,) = in_process("list", *ONE_ENGINE)["models"]
    assert (listed["reference"], listed["revision"], listed["fits"]) == (MODEL, None, True)
    assert in_process("cache", "weights")["entries"] == []

    modelscope.downloaded.clear()
    modelscope.storage.downloaded.clear()
    assert in_process("plan", MODEL, *ONE_ENGINE)["download_bytes"] == 0
    assert contents(prepare(MODEL)) == before
    assert modelscope.downloaded + modelscope.storage.downloaded == []

    # New weights of the same size, as a further round of training gives.
    overwrite(modelscope.repos[NAME] / WEIGHTS, 2**20, b"newer")
    assert contents(prepare(MODEL)) == contents(modelscope.repos[NAME])
    assert modelscope.storage.downloaded == [WEIGHTS]
    in_process("cache", "weights", "--clean")
    assert contents(theirs) == before


def test_the_login_of_its_client_is_used_and_stays_on_the_hub(modelscope, monkeypatch):
    modelscope.tokens[NAME] = "ms-saved"
    error = in_process("plan", MODEL)["error"]
    assert (error["cause"], "MODELSCOPE_API_TOKEN" in error["fix"]) == ("model-gated", True)
    HubConfig().save_token("ms-saved")
    assert in_process("plan", MODEL)["ok"]
    assert modelscope.storage.requests
    assert "ms-saved" not in str([str(headers) for _, headers in modelscope.storage.requests])
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "")
    assert not in_process("plan", MODEL)["ok"]


def test_a_saved_login_runs_no_code(modelscope, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    cookies = Path(modelscope.env["MODELSCOPE_HOME"], "credentials/cookies")
    cookies.parent.mkdir(parents=True)
    cookies.write_bytes(pickle.dumps(MakesAFolder()))
    assert (in_process("plan", MODEL)["ok"], (tmp_path / "made").exists()) == (True, False)


def test_a_tag_is_a_revision_and_a_new_readme_is_none(modelscope, tmp_path):
    modelscope.tags[NAME, "v1.0"] = write_model(tmp_path / "old")
    tagged = in_process("plan", MODEL, "--revision", "v1.0")["model"]["revision"]
    current = in_process("plan", MODEL)["model"]["revision"]
    assert (tagged.partition("@")[0], current.partition("@")[0]) == ("v1.0", "master")
    (modelscope.repos[NAME] / "README.md").write_text("News.")
    assert [
        in_process("plan", MODEL, "--revision", pin)["model"]["revision"] for pin in (tagged, current)
    ] == [tagged, current]
    assert "there is master" in in_process("plan", MODEL, "--revision", "main")["error"]["fix"]


@slow
def test_the_setting_hub_moves_plain_names_and_no_others(modelscope, hub, tmp_path, monkeypatch):
    hub.repos[NAME] = write_model(tmp_path / "other")
    on_hugging_face = prepare(NAME)
    monkeypatch.setenv("STOKER_HUB", "ModelScope")
    assert contents(prepare(NAME)) == contents(modelscope.repos[NAME])
    assert prepare(f"hf.co/{NAME}") == prepare(NAME, "--hub", "huggingface") == on_hugging_face
    listed = in_process("list", *ONE_ENGINE)["models"]
    assert [(each["reference"], each["bytes"] == 2**21) for each in listed] == [
        (f"hf.co/{NAME}", False),
        (MODEL, True),
    ]
    drafted = in_process("k8s", NAME, "--draft", NAME, "--profile", "a100-80gb", "--image", "stoker:1")
    assert str(drafted["manifests"]).count(f"'{MODEL}'") == 4


def test_an_adapters_base_comes_from_the_adapters_hub(modelscope, tmp_path):
    modelscope.repos["org/base"] = write_model(tmp_path / "base")
    modelscope.repos["me/tuned"] = write_adapter(tmp_path / "tuned", "org/base")
    assert "master@" in str(in_process("plan", "modelscope://me/tuned", *ONE_ENGINE)["model"]["adapter"])
    trained_elsewhere = write_adapter(tmp_path / "swift", "/mnt/.cache/modelscope/hub/models/org/tiny-1___5")
    assert f"--base {MODEL}," in in_process("plan", trained_elsewhere)["error"]["fix"]


def test_when_hugging_face_is_out_of_reach_the_advice_works(modelscope, hub):
    hub.go_away()
    assert "--hub modelscope" in in_process("plan", NAME)["error"]["fix"]
    assert in_process("plan", NAME, "--hub", "modelscope")["ok"]


def test_quantisations_are_found_by_their_names(modelscope, tmp_path):
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4}, "torch_dtype": "float16"}
    modelscope.repos["org/large"] = write_model(tmp_path / "large", **SEVENTY_B)
    for name in ("org/large-roleplay-AWQ", "fan/large-AWQ"):
        modelscope.repos[name] = write_model(tmp_path / name, **SEVENTY_B | awq)
    arguments = ("plan", "modelscope://org/large", "--profile", "a100-80gb")
    assert "serve plan modelscope://fan/large-AWQ " in in_process(*arguments)["advice"][-1]
    assert in_process(*arguments, "--trusted-publishers", "fan")["model"]["name"] == "fan/large-AWQ"


@pytest.mark.parametrize(
    ("text", "site", "revision", "variant"),
    [
        ("ModelScope://Qwen/Qwen3-0.6B/", "https://modelscope.cn", None, None),
        ("modelscope://Qwen/Qwen3-0.6B:UD-Q4_K_XL", "https://modelscope.cn", None, "UD-Q4_K_XL"),
        ("https://www.modelscope.cn/models/Qwen/Qwen3-0.6B/summary", "https://modelscope.cn", None, None),
        ("modelscope.cn/models/Qwen/Qwen3-0.6B/files?version=1", "https://modelscope.cn", None, None),
        ("https://www.modelscope.cn/Qwen/Qwen3-0.6B.git", "https://modelscope.cn", None, None),
        ("https://modelscope.cn/models/Qwen/Qwen3-0.6B/resolve/v1/a/b.gguf", "https://modelscope.cn", "v1", "a/b.gguf"),
        ("https://modelscope.cn/models/Qwen/Qwen3-0.6B/file/view/master/b.gguf?status=2", "https://modelscope.cn", "master", "b.gguf"),
        ("https://modelscope.cn/models/Qwen/Qwen3-0.6B/file/view/master?fileName=a%2Fb.gguf&status=2", "https://modelscope.cn", "master", "a/b.gguf"),
        ("modelscope.cn/Qwen/Qwen3-0.6B:q8_0", "https://modelscope.cn", None, "q8_0"),
        ("modelscope://Qwen/Qwen3-0.6B/b.gguf", "https://modelscope.cn", None, "b.gguf"),
        ("https://modelscope.ai/models/Qwen/Qwen3-0.6B", "https://www.modelscope.ai", None, None),
    ],
)  # fmt: skip
def test_addresses(nobody, text, site, revision, variant):
    found = parse_reference(text)
    assert (found.name, found.revision, found.variant) == ("Qwen/Qwen3-0.6B", revision, variant)
    assert found.store.connect().endpoint == site
    assert parse_reference(found.address).store is found.store


def test_the_variables_that_choose_the_site(nobody, monkeypatch):
    for variable, value, endpoint in [
        ("MODELSCOPE_PREFER_AI_SITE", "true", "https://www.modelscope.ai"),
        ("MODELSCOPE_DOMAIN", "older.example", "https://older.example"),
        ("MODELSCOPE_ENDPOINT", "http://inside.example:81/", "http://inside.example:81"),
    ]:
        monkeypatch.setenv(variable, value)
        assert parse_reference(MODEL).store.connect().endpoint == endpoint
    assert parse_reference(f"http://inside.example:81/models/{NAME}").address == MODEL


@pytest.mark.parametrize(
    "text",
    [
        "modelscope://",
        "modelscope://org",
        "modelscope://../x",
        "modelscope.cn/datasets/a/b",
        "modelscope://a/b/Q8_0",
    ],
)
def test_an_address_that_names_no_model(nobody, text):
    with pytest.raises(StokerError, match="does not name a model on ModelScope"):
        parse_reference(text)
