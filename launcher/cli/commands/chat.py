"""serve chat"""

import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.connect import CLIENT_SETTINGS, ModelOrServer, OneOfSeveral
from launcher.cli.options import Session, with_settings
from launcher.cli.output import write
from launcher.config import Tag, tagged
from launcher.errors import StokerError, during

if TYPE_CHECKING:
    from launcher.cli.chat.conversation import Conversation

PIPED_MAX_TOKENS = 1024  # Nobody is there to interrupt a reply that does not end.
SAMPLING = [name for name in tagged(Tag.DEFAULTS) if name not in ("system_prompt", "max_tokens", "truncate")]
HELP = '''\
/clear      forget the conversation
/exit       end the chat; so do /bye and Ctrl-D
/help       show this

Enter sends. Alt-Enter starts a new line, and so does Enter inside """ ... """.
A pasted block is one turn. Up recalls earlier turns, and Ctrl-R searches them.
Ctrl-C stops a reply. To send an image, write its path or drag the file in.'''


@with_settings(*CLIENT_SETTINGS, *SAMPLING)
@during("serve")
def chat(
    session: Session,
    wanted: ModelOrServer = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help=f"The longest reply. Default: {PIPED_MAX_TOKENS} if piped."),
    ] = None,
    model: OneOfSeveral = None,
    history: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep what you type in this file, for later chats.")
    ] = None,
) -> None:
    """Chat with a model, which is started if no server has it. /help lists the keys, and Ctrl-D ends it."""
    from launcher.cli.chat.conversation import Conversation
    from launcher.cli.connect.connect import connected
    from launcher.cli.connect.requirements import Requirements

    is_interactive = sys.stdin.isatty()
    if not is_interactive:
        max_tokens = max_tokens or PIPED_MAX_TOKENS
    fields = {name: getattr(session.settings, name) for name in session.settings.given_flags(*SAMPLING)}
    if max_tokens:
        fields["max_tokens"] = max_tokens
    with connected(session, wanted, model, Requirements("the chat", "chat")) as client:
        conversation = Conversation(client, session.reporter, system, fields, is_interactive)
        if is_interactive:
            session.reporter.fact("Chat", f"{client.model or client.url}; /help lists the keys")
            _chat_on_the_terminal(session, conversation, history)
        else:
            sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
            for line in sys.stdin:
                if not _take_turn(conversation, line.strip()):
                    break


def _chat_on_the_terminal(session: Session, conversation: "Conversation", history: Path | None) -> None:
    from launcher.cli.chat.editor import typed_turns

    for number in (signal.SIGTERM, signal.SIGHUP):  # They end the chat, where Ctrl-C ends only a turn.
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    for text in typed_turns(history):
        try:
            with during("serve"):
                if not _take_turn(conversation, text):
                    return
        except StokerError as error:
            session.reporter.error(error)
        except KeyboardInterrupt:
            write(sys.stderr, "")


def _take_turn(conversation: "Conversation", text: str) -> bool:
    """Run a command, or ask the model. False if the chat is to end."""
    command = text.strip()
    if command in ("/exit", "/bye", "/quit"):
        return False
    if command == "/clear":
        conversation.turns.clear()
    elif command in ("/help", "/?"):
        write(sys.stderr, HELP)
    elif conversation.is_interactive and re.fullmatch(r"/[a-z]+", command):
        conversation.reporter.warn(f"{command} is not a command. /help lists them.")
    elif command:
        conversation.ask(text)
    return True
