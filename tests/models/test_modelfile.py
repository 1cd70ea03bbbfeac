"""What Ollama keeps beside a model, and its newer manifests. The real Ollama judges the prompts."""

import json

import pytest
from support.commands import in_process, request
from support.engines import WITH_ENGINES
from support.ollama import real_ollama, write_blob, write_stored_model

from launcher.models.templates.go_template import to_jinja
from launcher.models.templates.prompt import PromptTemplate

LAPTOP = ("--profile", "cpu-16gb")
PLACE = "registry.ollama.ai/library/tuned/latest"
CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
GO_TEMPLATES = [
    CHATML,
    "{{ if .System }}[S]{{ .System }}\n{{ end }}[U]{{ .Prompt }}\n[A]",
    "{{- with .System }}{{ . }} {{ end -}}  Q: {{ .Prompt }} A: {{ .Response }} (end)\n",
    """{{- /* The system prompt goes into the next question. */ -}}
{{- $pending := "" }}
{{- range $i, $turn := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
{{- if eq .Role "system" }}{{ $pending = printf "%s%s}}\\n" $pending .Content }}{{ continue }}
{{- else if or (eq $turn.Role "user" "tool") false }}<q{{ $i }}>{{ $pending }}{{ .Content }}{{ $pending = `` }}
{{- else }}<a>{{ if not .ToolCalls }}{{ .Content }}{{ else }}{{ json .ToolCalls }}{{ end }}
{{- end }}
{{- if and $last (ne .Role "assistant") (gt (len $.Messages) 0) }}<a>{{ else }}</>{{ end }}
{{- end }}{{ range .Tools }}{{ .Function }}{{ end }}{{ .Messages | len }}""",
]
CHATS = [
    [("user", "Hi")],
    [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Rain?")],
    [("user", "One"), ("user", "two"), ("assistant", "Three"), ("system", "Stop."), ("user", "Four")],
]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def as_messages(turns):
    return [{"role": role, "content": text} for role, text in turns]


def changes(*flags):
    plan = in_process("plan", "ollama://tuned", *LAPTOP, *flags)
    assert plan["ok"], plan
    return plan, [(change["what"], change["from"], change["to"]) for change in plan["changes"]]


def test_the_plan_says_what_is_used_and_what_is_not(store):
    parameters = {"temperature": 0.2, "num_predict": -1, "num_ctx": 2048, "mirostat": 1, "stop": ["a", "b"]}
    write_stored_model(store, PLACE, layers={"system": "A secret.", "params": parameters, "template": CHATML})
    plan, listed = changes()
    assert ("defaults", None, "a system prompt, 2 stop strings, temperature 0.2, context 2048") in listed
    assert ("Ollama's Modelfile", "mirostat", "not used") in listed
    assert ("chat template", None, "from Ollama's Modelfile") in listed
    assert "A secret" not in json.dumps(plan)
    assert (plan["context"], changes("--context", 4096)[0]["context"]) == (2048, 4096)


def test_a_context_that_does_not_fit_is_shortened(store):
    write_stored_model(store, PLACE, 4, layers={"params": {"num_ctx": 256000}}, context_length=262144)
    plan, listed = changes()
    assert ("context", 256000, plan["context"]) in listed
    assert in_process("plan", "ollama://tuned", "--profile", "h200")["context"] == 256000


def test_a_reply_does_not_stop_where_its_reasoning_begins(store):
    stops = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]  # as a pull from hf.co has them
    write_stored_model(store, PLACE, layers={"params": {"stop": stops}, "template": CHATML})
    listed = changes()[1]
    assert ("defaults", None, "2 stop strings") in listed
    assert ("Ollama's Modelfile", "stop <think>, stop </think>", "not used") in listed


@pytest.mark.parametrize(
    "template", ["{{ .Prompt }}", "{{ if .Suffix }}<{{ .Prompt }}|{{ .Suffix }}>{{ end }}"]
)
def test_a_base_models_template_is_no_chat_format(store, template):
    write_stored_model(store, PLACE, layers={"template": template})
    assert ("chat template", None, "plain") in changes()[1]


@pytest.mark.parametrize(
    "layers",
    [
        {"template": "{{ .Prompt }}", "config": {"renderer": "novel"}},
        {"template": "{{ html .Prompt }}:"},
        {"template": "{{ if .System }}{{ .Prompt }}"},
        {"template": "{{ .Prompt.__class__ }}"},
        {"template": "It leaves the question out."},
    ],
)
def test_a_format_that_cannot_be_read_is_asked_for(store, layers):
    write_stored_model(store, PLACE, layers=layers)
    error = in_process("plan", "ollama://tuned", *LAPTOP)["error"]
    assert (error["cause"], "--chat-template" in error["fix"]) == ("chat-template-missing", True)


@pytest.mark.parametrize("layers", [{"params": "[1]"}, {"params": {"num_ctx": "x"}}, {"messages": [3]}])
def test_damaged_settings_are_refused(store, layers):
    write_stored_model(store, PLACE, layers=layers)
    error = in_process("plan", "ollama://tuned", *LAPTOP)["error"]
    assert (error["cause"], "ollama rm" in error["fix"]) == ("config-invalid", True)


@pytest.mark.parametrize(
    ("pulled", "chosen"),
    [(("mlx", "ggml", "llamacpp"), "llamacpp"), (("mlx", "ggml"), "ggml"), (("mlx",), None)],
)
def test_the_newer_manifest_wins_and_its_gguf_entry_is_taken(store, pulled, chosen):
    write_stored_model(store, PLACE)  # a stale copy
    blobs, entries = {}, []
    for runner in ("mlx", "ggml", "llamacpp"):
        blobs[runner] = write_stored_model(store, f"h/o/{runner}/latest")
        manifest = (store / f"manifests/h/o/{runner}/latest").read_text()
        digest = write_blob(store, manifest) if runner in pulled else f"sha256:{'0' * 64}"
        entries.append({"runner": runner, "digest": digest})
    (tag := store / "manifests-v2/ollama.com/library/tuned/latest").parent.mkdir(parents=True)
    tag.symlink_to("../../../../blobs/" + write_blob(store, {"manifests": entries}).replace(":", "-"))
    plan = in_process("plan", "ollama://tuned", *LAPTOP)
    assert str(blobs[chosen]) in plan["command"] if chosen else "on MLX" in plan["error"]["message"]


def test_a_store_with_only_newer_manifests_is_listed(store):
    write_stored_model(store, "host%3A5000/me/tuned/v1")
    (store / "manifests").rename(store / "manifests-v2")
    assert "ollama://host:5000/me/tuned:v1" in json.dumps(in_process("list", *LAPTOP))


def ollamas_prompt(url, name, messages):
    body = {"model": name, "messages": messages, "stream": False, "_debug_render_only": True}
    return request(f"{url}/api/chat", body).json["_debug_info"]["rendered_template"]


def test_templates_are_laid_out_as_the_real_ollama_does(smollm_gguf, tmp_path):
    with real_ollama(tmp_path) as (url, create):
        for number, template in enumerate(GO_TEMPLATES):
            create(f"t{number}", f'FROM {"t0" if number else smollm_gguf}\nTEMPLATE """{template}"""\n')
            for messages in map(as_messages, CHATS):
                ours = PromptTemplate(to_jinja(template)).render({"messages": messages})
                assert ours == ollamas_prompt(url, f"t{number}", messages)


def test_a_model_is_served_with_the_modelfile_that_the_real_ollama_stored(smollm_gguf, serve, tmp_path):
    bare = tmp_path / "bare.gguf"  # Like many of Ollama's, it has no template of its own.
    bare.write_bytes(
        smollm_gguf.read_bytes().replace(b"tokenizer.chat_template", b"tokenizer.lost_template", 1)
    )
    lines = [
        f"FROM {bare}",
        f'TEMPLATE """{CHATML}"""',
        "SYSTEM You count aloud.",
        "MESSAGE user Count to two.",
    ]
    lines += [
        "MESSAGE assistant 1, 2",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        "PARAMETER num_predict 12",
        "PARAMETER stop Paris",
    ]
    chats = [
        as_messages([("user", "Count to fifty.")]),
        as_messages([("user", "What is the capital of France?")]),
    ]
    with real_ollama(tmp_path) as (url, create):
        create("counter", "\n".join(lines))
        prompt = ollamas_prompt(url, "counter", chats[0])
        theirs = [
            request(f"{url}/api/chat", {"model": "counter", "messages": chat, "stream": False}).json
            for chat in chats
        ]
    server = serve("ollama://counter", env={**WITH_ENGINES, "OLLAMA_MODELS": str(tmp_path / "store")})
    ours = [server.request("/v1/chat/completions", {"messages": chat}).json for chat in chats]
    for reply, expected in zip(ours, theirs, strict=True):
        (choice,) = reply["choices"]
        assert choice["message"]["content"].strip() == expected["message"]["content"].strip()
        assert choice["finish_reason"] == expected["done_reason"]
    assert [reply["choices"][0]["finish_reason"] for reply in ours] == ["length", "stop"]
    tokens = [
        server.request("/tokenize", body).json["tokens"]
        for body in ({"messages": chats[0]}, {"prompt": prompt})
    ]
    assert tokens[0] == tokens[1]

    # A request's own system prompt and fields take the place of the Modelfile's.
    own = server.request("/tokenize", {"messages": as_messages([("system", "Sing."), ("user", "Hi")])}).json
    text = server.request("/detokenize", {"tokens": own["tokens"]}).json["prompt"]
    assert ("Sing." in text, "aloud" in text, "1, 2" in text) == (True, False, True)
    assert server.chat(messages=chats[0], max_tokens=3).json["usage"]["completion_tokens"] == 3
