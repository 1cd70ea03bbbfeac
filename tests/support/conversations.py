"""Users who each ask questions about a document of their own, after one shared system prompt."""

import secrets

from launcher.tuning.texts import TOPICS, notes
from support.commands import request

SYSTEM_TOKENS = 200
REPLY_TOKENS = 8


class Conversation:
    def __init__(self, url, key, document_tokens):
        self._url = url
        self._key = key
        self._document = notes(secrets.token_hex(4), document_tokens)
        self._messages = [{"role": "system", "content": notes("Answer in a few words.", SYSTEM_TOKENS)}]
        self.replies = []

    def take_turn(self):
        """Ask on a new connection, as a client does after its user has read the last answer."""
        question = f"Which room is for {TOPICS[len(self.replies)]}?"
        if not self.replies:
            question = self._document + question
        self._messages.append({"role": "user", "content": question})
        body = {"messages": self._messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
        reply = request(f"{self._url}/v1/chat/completions", body, {"x-api-key": self._key})
        assert reply.status == 200, reply.text
        self._messages.append(
            {"role": "assistant", "content": reply.json["choices"][0]["message"]["content"]}
        )
        self.replies.append(reply)

    @property
    def replicas(self):
        return {reply.headers["X-Replica"] for reply in self.replies}


def cached_share(conversations):
    """The part of the prompt tokens that was found in a cache, in all turns but the first."""
    usages = [reply.json["usage"] for each in conversations for reply in each.replies[1:]]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)
