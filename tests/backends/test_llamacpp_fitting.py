"""Each way to fit, on the real llama.cpp."""

import re
from pathlib import Path

import pytest
from support.commands import succeed
from support.engines import OUT, WITH_ENGINES, checkpoint, snapshot
from support.images import about, plain_png
from support.real_shapes import shape
from support.vulkan import as_the_users_own, software_gpu


@pytest.fixture(autouse=True)
def _with_engines(monkeypatch, llama_server):
    monkeypatch.setenv("STOKER_SHARED_HOME", WITH_ENGINES["STOKER_SHARED_HOME"])


def buffers(server):
    """The MiB of each kind of buffer on each device, as the engine's log gives them."""
    found = re.findall(r"(\w+) +(model|KV) buffer size = +([\d.]+) MiB", server.log)
    return {(device, kind): float(size) for device, kind, size in found}


VERBOSE = ("--verbose", "--", "--log-verbosity", "4")


def test_five_bit_weights_and_an_eight_bit_cache(serve, smollm):
    server = serve(smollm, "--quantize", "5bit", "--cache-bits", "8", *VERBOSE)
    assert "Paris" in server.answer()
    assert buffers(server)["CPU", "KV"] * 2**20 == pytest.approx(server.plan["memory"]["kv_cache"], rel=0.01)


@pytest.mark.parametrize("bits", ["6bit", "4bit"])
def test_the_size_of_a_k_quant_is_predicted(engine_python, smollm, home, bits):
    config = shape("llama", 8, 512, 8, 2, 2048, 49152, 512)
    model = checkpoint(engine_python, "make_full_size", smollm, OUT, config)
    predicted = succeed("plan", model, "--quantize", bits)["memory"]["weights"]
    written = Path(succeed("prepare", model, "--quantize", bits)["path"], "model.gguf").stat().st_size
    assert predicted == pytest.approx(written, rel=0.04)


@pytest.mark.parametrize("method", ["fp8", "gptq", "compressed-tensors"])
def test_a_quantised_checkpoint_is_requantised(serve, engine_python, smollm, method):
    server = serve(checkpoint(engine_python, "make_quantized", smollm, OUT, method))
    change = next(change for change in server.plan["changes"] if change["what"] == "quantization")
    assert (server.plan["backend"], change["from"], change["to"]) == ("llamacpp", method, "8bit")
    assert "Paris" in server.answer()


def test_experts_go_to_the_cpu_before_whole_layers(serve, vulkan_server, engine_python, smollm, tmp_path):
    config = shape("mixtral", 4, 256, 4, 2, 512, 49152, 512, num_local_experts=8, num_experts_per_tok=2)
    mixture = checkpoint(engine_python, "make_full_size", smollm, OUT, config)
    flags = (mixture, "--backend", "llamacpp", "--quantize", "none")
    flags += ("--context", "32")  # The software device is slow, and random weights would fill more.
    whole = succeed("plan", *flags, *software_gpu(tmp_path))["memory"]["total"]
    machine = software_gpu(tmp_path, f"{(whole >> 20) - 9} MiB")
    server = serve(*flags, *machine, *VERBOSE, env=as_the_users_own(vulkan_server))
    assert (server.plan["cpu_expert_layers"], server.plan["cpu_layers"]) == (2, 0)
    assert buffers(server)["Vulkan0", "model"] * 2**20 == pytest.approx(
        server.plan["memory"]["weights"], rel=0.02
    )


def test_a_vision_model_keeps_its_images(serve, hub, tmp_path):
    server = serve(snapshot("HuggingFaceTB/SmolVLM-256M-Instruct"))
    assert (server.plan["backend"], server.plan["command"].count("--mmproj")) == ("llamacpp", 1)
    assert "red" in server.answer(messages=about(plain_png(255, 0, 0)), max_tokens=8).lower()
    too_many = server.chat(messages=about(plain_png(255, 0, 0, 64, 64)) * 100)
    assert (too_many.status, "prompt is too long" in too_many.text) == (400, True)
    assert server.chat(messages=about("data:image/png;base64,AAAA")).status == 400
    assert server.chat(messages=about("http://127.0.0.1:1/a.png")).status == 400

    # From a repository of GGUF files, the projector is fetched with the model.
    prepared = Path(server.plan["command"][server.plan["command"].index("--mmproj") + 1]).parent
    server.close()
    repo = hub.repos["org/eyes-GGUF"] = tmp_path / "repo"
    repo.mkdir()
    (repo / "eyes-F16.gguf").symlink_to(prepared / "model.gguf")
    for kind in ("F16", "F32"):
        (repo / f"mmproj-{kind}.gguf").symlink_to(prepared / "mmproj-model.gguf")
    server = serve("org/eyes-GGUF", env=hub.env)
    assert "blue" in server.answer(messages=about(plain_png(0, 0, 255)), max_tokens=8).lower()
    assert set(hub.downloaded) == {"eyes-F16.gguf", "mmproj-F16.gguf"}
