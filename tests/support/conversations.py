"""Users who each ask questions about a document of their own, after one shared system prompt."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from launcher.tuning.texts import TOPICS, notes
from support.commands import request

SYSTEM_TOKENS = 200
REPLY_TOKENS = 8


@dataclass
class Outcome:
    seconds: float
    cached_share: float  # of the prompt tokens of all turns but the first
    replicas: list[list[str]]  # for each user, the replica of each turn


def converse(url, headers, users, at_once, turns, document_tokens):
    """Each turn takes a new connection, as it does after a user has read the last answer."""

    def one_user(_):
        messages = [{"role": "system", "content": notes("Answer in a few words.", SYSTEM_TOKENS)}]
        document = notes(secrets.token_hex(4), document_tokens)
        replies = []
        for topic in TOPICS[:turns]:
            messages.append({"role": "user", "content": f"{document}Which room is for {topic}?"})
            document = ""
            body = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
            reply = request(f"{url}/v1/chat/completions", body, headers)
            assert reply.status == 200, reply.text
            messages.append({"role": "assistant", "content": reply.json["choices"][0]["message"]["content"]})
            replies.append(reply)
        return replies

    started = time.monotonic()
    with ThreadPoolExecutor(at_once) as pool:
        conversations = list(pool.map(one_user, range(users)))
    seconds = time.monotonic() - started
    later = [reply.json["usage"] for replies in conversations for reply in replies[1:]]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in later)
    return Outcome(
        seconds,
        cached / sum(usage["prompt_tokens"] for usage in later),
        [[reply.headers["X-Replica"] for reply in replies] for replies in conversations],
    )
