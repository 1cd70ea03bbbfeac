"""What clients say reaches no log, and is no evidence of why an engine failed."""

import signal

import pytest
from support.commands import eventually, scripted, succeed
from support.engines import WITH_ENGINES

from launcher import workers
from launcher.process.serving_output import WITHHELD, ServingOutput

SECRET = "my diagnosis is scrofula"
OUT_OF_MEMORY = "CUDA out of memory"


def saying(text):
    return {"messages": [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": text}]}


def all_that_was_written(server, home):
    files = [path for path in home.rglob("*") if path.is_file() and not path.is_symlink()]
    return server.log + "".join(path.read_text(errors="replace") for path in files)


def context_after_a_restart(server):
    eventually(lambda: server.metric("stoker_engine_restarts_total") == 1)
    return server.request("/v1/models").json["data"][0]["max_model_len"]


@pytest.mark.parametrize(
    ("line", "logged"),
    [
        ("slot 3: eval time =   912.07 ms", "slot 3: eval time =   912.07 ms"),
        (f"slot 3: eval time = 1.5 ms {SECRET}", WITHHELD),
        ("4111 1111", WITHHELD),
        (
            f'(pid 7) File "{workers.FOLDER}/keeper.py", line 12, in {SECRET}',
            f'  File "{workers.FOLDER}/keeper.py", line 12',
        ),
        (f'File "{__file__}", line 12, in main', WITHHELD),
        (f'File "{workers.FOLDER}/{SECRET}.py", line 12', WITHHELD),
        ("ScrofulaError: no traceback came before", WITHHELD),
    ],
)
def test_only_what_is_known_to_be_the_engines_own_is_logged(line, logged):
    output = ServingOutput(["slot 0: eval time = 1.25 ms", "1 2"], [workers.FOLDER], logs_prompts=False)
    assert output.redact(line) == logged


def test_a_traceback_keeps_its_places_and_the_name_of_its_exception():
    output, frame = ServingOutput([], [workers.FOLDER], False), f'  File "{workers.FOLDER}/keeper.py", line 1'
    lines = [
        frame,
        "    raise ValueError(text)",
        "    ^^^",
        f"json.JSONDecodeError: {SECRET}",
        f"OtherError: {SECRET}",
    ]
    assert list(map(output.redact, lines)) == [frame, WITHHELD, None, "JSONDecodeError", WITHHELD]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--log-prompts",)])
def test_an_engines_last_words_quote_a_client_only_on_request(serve, home, tiny, flags):
    server = serve(tiny, "-v", *flags, env=scripted())
    assert (
        server.chat(**saying(SECRET), echo_prompt=True, raises=SECRET.encode().hex(), exit=True).status == 503
    )
    eventually(lambda: server.metric("stoker_engine_restarts_total") == 1)
    server.stop()
    assert (SECRET in all_that_was_written(server, home)) == bool(flags)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["killed", "aborted later", "exits at once", "exits later"])
def test_a_clients_words_are_no_evidence(serve, home, tiny, ending):
    server = serve(tiny, env=scripted())
    server.chat(
        **saying(f"I got:\n{OUT_OF_MEMORY}"), echo_prompt=True, fails=400, exit=ending == "exits at once"
    )
    if ending == "exits later":
        server.chat(exit=True)
    elif ending != "exits at once":
        server.engine.send_signal(signal.SIGKILL if ending == "killed" else signal.SIGABRT)
    assert context_after_a_restart(server) == 8192
    assert ("out-of-memory" in server.log, succeed("plan", tiny, env=scripted())["context"]) == (False, 8192)


@pytest.mark.slow
@pytest.mark.parametrize("goes_on", [False, True])
def test_only_an_engines_own_last_words_are_evidence(serve, home, tiny, goes_on):
    server = serve(tiny, env=scripted())
    server.chat(raises=f"{OUT_OF_MEMORY} for {SECRET}".encode().hex(), exit=not goes_on)
    if goes_on:
        assert server.chat(stream=True, pause=0.1, max_tokens=3).status == 200
        server.chat(exit=True)
    assert context_after_a_restart(server) == (8192 if goes_on else 4096)
    assert SECRET not in all_that_was_written(server, home)
    if not goes_on:
        assert succeed("explain", min(home.glob("logs/*scripted*")))["cause"] == "out-of-memory"


def test_llamacpp_quotes_a_malformed_grammar_to_nobody(serve, home, smollm_gguf):
    server = serve(smollm_gguf, "-v", env=WITH_ENGINES)
    for text in (SECRET, OUT_OF_MEMORY):
        assert server.chat(guided_grammar=f"root ::= ) {text}").status == 400
    server.engine.kill()
    assert context_after_a_restart(server) == server.plan["context"]
    written = all_that_was_written(server, home)
    assert (SECRET in written, OUT_OF_MEMORY in written, "out-of-memory" in written) == (False, False, False)
    assert WITHHELD in written
