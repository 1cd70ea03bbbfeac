"""The turns of a chat, and what is done when the server refuses one or cuts its reply."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from launcher.causes import ExitCode
from launcher.chat_formats.parts import image_part, text_part
from launcher.cli.chat.images import data_url, find_images
from launcher.cli.chat.reply import ReplyPrinter
from launcher.cli.connect.client import Client, Refusal
from launcher.errors import StokerError
from launcher.report import Reporter

Message = dict[str, Any]
CONTEXT_FULL = "context_length_exceeded"


@dataclass
class Conversation:
    client: Client
    reporter: Reporter
    system: str | None
    fields: dict[str, Any]  # of each request, such as max_tokens
    is_interactive: bool  # Only a person can be told that old turns are forgotten, or interrupt a reply.
    turns: list[tuple[Message, Message]] = field(default_factory=list)

    def ask(self, text: str) -> None:
        """Print the reply to one turn. After an error, the conversation is as it was before."""
        named = find_images(text)
        for path in named.missing:
            self.reporter.warn(f"There is no file {path}, so only its name is sent.")
        content: str | list[Message] = text
        if named.files and self.client.takes_images is False:
            self.reporter.warn(f"{self.client.model} takes no images, so only the text is sent.")
        elif named.files:
            content = [*(image_part(data_url(file)) for file in named.files), text_part(named.text)]
            self.reporter.fact("Image", "\n".join(map(str, named.files)))
        self._ask_within_the_context({"role": "user", "content": content})

    def _ask_within_the_context(self, question: Message) -> None:
        kept = self.turns
        while True:
            try:
                reply = self._print_reply(kept, question)
                break
            except Refusal as refusal:
                if refusal.code != CONTEXT_FULL:
                    raise
                if not kept:
                    refusal.fix = "Send less at once, or start the chat with a larger --context."
                    raise
                if not self.is_interactive:
                    refusal.fix = "A line with /clear starts a new conversation."
                    raise
                kept = kept[(len(kept) + 1) // 2 :]  # By half, since each cut costs the engine's cache.
        if forgotten := len(self.turns) - len(kept):
            self.reporter.warn(
                f"The context is full: the oldest {forgotten} of {len(self.turns)} turns were dropped."
            )
        self._say_if_cut(reply)
        self.turns = kept
        if reply.answer:
            self.turns.append((question, {"role": "assistant", "content": reply.answer}))

    def _print_reply(self, turns: list[tuple[Message, Message]], question: Message) -> ReplyPrinter:
        messages: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        messages += [message for turn in turns for message in turn]
        reply = ReplyPrinter()
        try:
            with closing(self.client.stream_chat(messages=[*messages, question], **self.fields)) as choices:
                for choice in choices:
                    reply.add(choice)
        except KeyboardInterrupt:
            if not self.is_interactive:
                raise
            reply.finish_reason = "interrupted"
        finally:
            reply.end()
        if reply.finish_reason is None:
            message = "The server broke off its reply."
            raise StokerError("engine-failed", message, "Try again.", ExitCode.ENGINE_FAILED)
        return reply

    def _say_if_cut(self, reply: ReplyPrinter) -> None:
        limit = self.fields.get("max_tokens")
        if reply.finish_reason == "interrupted":
            self.reporter.fact("Stopped", "The reply was cut by Ctrl-C.")
        elif reply.finish_reason == "length" and limit:
            self.reporter.warn(f"The reply was cut, at --max-tokens {limit} or the context's end.")
        elif reply.finish_reason == "length":
            self.reporter.warn("The reply was cut, at the context's end or the model's own limit.")
