"""serve chat, on a real pseudo-terminal and on a pipe."""

import base64
import signal
import stat

import psutil
import pytest
from support.commands import Server, eventually, is_alive, run, scripted, succeed
from support.engines import WITH_ENGINES
from support.images import plain_png
from support.models import write_embedder, write_model, write_thinking_model
from support.terminal import CTRL_C, CTRL_D, UP, Terminal

from launcher.cli.chat.images import data_url, find_images
from launcher.errors import StokerError

slow = pytest.mark.slow
RED = base64.b64decode(plain_png(255, 0, 0).partition(",")[2])


def servers():
    return succeed("ps")["servers"]


@pytest.fixture(scope="module")
def reciting(tiny, tmp_path_factory):
    """A server whose reply is the conversation that it was sent."""
    env = {**scripted("recite"), "STOKER_HOME": str(tmp_path_factory.mktemp("home"))}
    with Server(tiny, env=env) as server:
        server.env = env
        yield server


def replies(lines):
    return [line for line in lines if not line.startswith(("> ", "  ", "Warning"))]


@slow
def test_a_block_is_one_turn_however_it_arrives(reciting):
    blocks = {
        "a marked paste": "\x1b[200~one\r\rtwo\x1b[201~\r",
        "an unmarked paste": "one\r\rtwo\r",
        "Alt-Enter": "one\x1b\r\x1b\rtwo\r",
        "quotes": '"""one\r\rtwo"""\r',
    }
    with Terminal("chat", env=reciting.env) as terminal:
        for how, keys in blocks.items():
            assert replies(terminal.ask(keys))[-3:] == ["user:one", "", "two"], how
            terminal.ask("/clear\r")
        long_block = "".join(f"line {number:04} {'x' * 50}\r" for number in range(40))  # several reads
        assert "\n".join(terminal.ask(long_block)).count("user:") == 1
        terminal.type(CTRL_D)
        assert terminal.end() == 0


@slow
def test_commands_and_history(reciting, tmp_path):
    env = {**reciting.env, "HOME": str(tmp_path)}
    with Terminal("chat", "TINY", "--system", "Be brief.", env=env, cwd=tmp_path) as terminal:
        assert "/clear      forget the conversation" in terminal.ask("/help\r")
        assert "/hlep is not a command" in terminal.ask("/hlep\r")[1]
        assert replies(terminal.ask("a secret\r")) == ["system:Be brief. user:a secret"]
        assert "user:a secret assistant:" in replies(terminal.ask("more\r"))[0]
        terminal.ask("/clear\r")
        terminal.wait_until(lambda: terminal.is_at_the_prompt)
        for recalled in ("/clear", "more", "a secret"):
            terminal.type(UP)
            terminal.wait_until(lambda recalled=recalled: terminal.lines[-1] == f"> {recalled}")
        terminal.type(CTRL_C)
        assert "Ctrl-D or /exit ends the chat." in terminal.ask(CTRL_C)
        terminal.type("/bye\r")
        assert terminal.end() == 0
    written = [*tmp_path.rglob("*"), *(tmp_path / reciting.env["STOKER_HOME"]).rglob("*")]
    assert [path for path in written if path.is_file() and b"a secret" in path.read_bytes()] == []


@slow
def test_a_history_file_is_private_and_outlasts_the_chat(reciting, tmp_path):
    for keys in ("remember me\r", UP + "\r"):
        with Terminal("chat", reciting.url, "--history", tmp_path / "history", env=reciting.env) as terminal:
            terminal.ask("\r")  # The file is read in the background.
            assert replies(terminal.ask(keys)) == ["user:remember me"]
    assert stat.S_IMODE((tmp_path / "history").stat().st_mode) == 0o600


@slow
def test_a_text_model_gets_an_images_name_and_a_warning(reciting, tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    result = run("chat", input="Rename red.png\n/usr is full\n", env=reciting.env, cwd=tmp_path)
    assert (result.out.splitlines()[0], result.out.endswith("user:/usr is full\n")) == (
        "user:Rename red.png",
        True,
    )
    assert "tiny takes no images" in result.err


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("What is {folder}/my cat.png?", "What is my cat.png?"),
        (r"{folder}/my\ cat.png is what?", "my cat.png is what?"),
        ("See '{folder}/my cat.png' now", "See my cat.png now"),
        ('See "~/my cat.png".', "See my cat.png."),
        ("(file://{folder}/my%20cat.png)", "(my cat.png)"),
        (r"'{folder}/it'\''s.JPG' ", "it's.JPG "),
        ("Is ./my cat.png\nlike it's.JPG, or not?", "Is my cat.png\nlike it's.JPG, or not?"),
    ],
)
def test_an_image_is_found_as_terminals_and_people_write_it(tmp_path, monkeypatch, written, text):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    names = ["my cat.png", "it's.JPG"]
    for name in (*names, "cat.png"):
        (tmp_path / name).write_bytes(RED)
    found = find_images(written.format(folder=tmp_path))
    assert (found.text, found.missing) == (text, [])
    assert [file.resolve() for file in found.files] == [tmp_path / name for name in names if name in text]


def test_other_words_are_no_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(RED)
    text = f"a.png.bak b.png .png https://example.org/a.png https:/{tmp_path}/a.png ~/none.png \0.png"
    found = find_images(text)
    assert (found.text, found.files, found.missing) == (text, [], ["~/none.png"])


def test_an_images_type_comes_from_its_bytes(tmp_path):
    (tmp_path / "red.jpg").write_bytes(RED)
    assert data_url(tmp_path / "red.jpg") == plain_png(255, 0, 0)
    (tmp_path / "red.jpg").write_text("words")
    with pytest.raises(StokerError, match="is not an image"):
        data_url(tmp_path / "red.jpg")


@slow
def test_a_started_server_is_shared_and_ends_with_its_last_client(home, tmp_path):
    model = write_thinking_model(tmp_path / "model")
    env = {**scripted("say:<think>Hm.</think>Yes."), "STOKER_HOST": "0.0.0.0"}
    with Terminal("chat", model, "--max-tokens", "1", env=env) as first:
        said = first.ask("hi\r")
        assert said[1:6] == ["Thinking...", "Hm.", "...done thinking.", "", "Yes."]
        assert "The reply was cut, at --max-tokens 1" in said[6]
        (server,) = servers()
        assert server["url"].startswith("http://127.0.0.1:")
        with Terminal("chat", model, "--max-tokens", "1", env=env) as second:
            second.wait_until(lambda: second.is_at_the_prompt)
            first.process.send_signal(signal.SIGTERM)
            assert first.end() == 128 + signal.SIGTERM
            assert ("Yes." in second.ask("hi\r"), servers()) == (True, [server])
            family = [psutil.Process(server[key]) for key in ("pid", "engine_pid")]
            second.process.kill()
            eventually(lambda: not any(map(is_alive, family)))
    assert list(home.glob("servers/*.*")) == []


@slow
def test_a_folder_of_the_same_name_and_other_flags_get_a_server_of_their_own(home, reciting, tiny, tmp_path):
    env = {**reciting.env, **scripted("say:Other.")}
    for arguments in ([write_model(tmp_path / "tiny")], [tiny, "--dtype", "float32"]):
        assert run("chat", *arguments, "--max-tokens", "1", input="hi\n", env=env).out == "Other.\n"
    assert run("chat", tiny, "--context", "64", input="hi\n", env=env).out == "user:hi\n"
    assert [server["url"] for server in succeed("ps", env=env)["servers"]] == [reciting.url]


@slow
def test_what_cannot_chat_is_refused_and_leaves_no_server(home, tiny, tmp_path):
    crashed = run("chat", tiny, "--json", input="hi\n", env=scripted("crash"))
    assert (crashed.code, crashed.error["cause"]) == (4, "engine-failed")
    embedder = run("chat", write_embedder(tmp_path / "embedder"), "--json", input="hi\n", env=scripted())
    assert embedder.error["cause"] == "model-unsuitable"
    assert "no model is named" in run("chat", input="hi\n").err
    assert (servers(), list(home.glob("servers/*.*"))) == ([], [])


@slow
def test_ctrl_c_during_the_start_ends_the_server(home, tiny):
    with Terminal("chat", tiny, env=scripted("talk")) as terminal:
        terminal.wait_for("Starting scripted")
        family = psutil.Process(terminal.process.pid).children(recursive=True)
        terminal.type(CTRL_C)
        assert (terminal.end(), any(map(is_alive, family))) == (128 + signal.SIGINT, False)


def test_a_real_model_survives_ctrl_c_and_a_full_context(home, smollm_gguf):
    filler = "The sky is blue. " * 22
    with Terminal(
        "chat", smollm_gguf, "--context", "256", "--temperature", "0", env=WITH_ENGINES, columns=200
    ) as terminal:
        terminal.wait_until(lambda: terminal.is_at_the_prompt)
        before = len(terminal.lines)
        terminal.type("Write a very long story about a dragon.\r")
        terminal.wait_until(lambda: len(terminal.lines) > before)
        terminal.type(CTRL_C)
        terminal.wait_for("The reply was cut by Ctrl-C.")
        assert "prompt is too long" in " ".join(terminal.ask(filler * 3 + "\r"))
        said = [line for _ in range(3) for line in terminal.ask(filler + "Repeat that.\r")]
        assert any("The context is full: the oldest" in line for line in said)
        assert not any(line.startswith("Error") for line in said)
        terminal.type(CTRL_D)
        assert (terminal.end(), servers()) == (0, [])
