"""Reads the user's turns from a terminal."""

import select
import sys
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from launcher.cli.output import write

FENCE = '"""'
LINE_ENDS = (Keys.ControlM, Keys.ControlJ)


def typed_turns(history_file: Path | None) -> Iterator[str]:
    """Yield each turn, until Ctrl-D. The prompt stays on the terminal if stdout is redirected."""
    editor: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        history=_history(history_file),
        key_bindings=_key_bindings(),
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            text = editor.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                write(sys.stderr, "Ctrl-D or /exit ends the chat.")
            continue
        if text.startswith(FENCE) and not _is_open_block(text):
            text = text.rstrip().removeprefix(FENCE).removesuffix(FENCE)
        yield text.strip("\n").rstrip()  # The first line of pasted code keeps its indent.


def _history(file: Path | None) -> History:
    if file is None:
        return InMemoryHistory()
    file.touch(0o600)
    return FileHistory(file)


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _is_open_block(buffer.text) or _is_inside_a_paste(event):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("tab")
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return bindings


def _is_open_block(text: str) -> bool:
    return text.startswith(FENCE) and FENCE not in text.removeprefix(FENCE)


def _is_inside_a_paste(event: KeyPressEvent) -> bool:
    """For a terminal that does not mark a paste: more text has arrived with this Enter."""
    waiting = [press.key for press in event.app.key_processor.input_queue]
    if waiting:
        return any(key in LINE_ENDS or not isinstance(key, Keys) for key in waiting)
    return bool(select.select([sys.stdin], [], [], 0)[0])
