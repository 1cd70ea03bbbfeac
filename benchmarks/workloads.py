"""What people really send. A `seed` changes a prompt from its start, so that no earlier run is in a cache."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness import TOPICS, post_all, question, tokens_per_second

USERS, TURNS, REPLY_TOKENS = 4, 4, 12
CODE = '''def summarise_orders(orders, tax_rate):
    """Add up the orders of each customer, with tax."""
    totals = {}
    skipped = []
    for order in orders:
        if order["status"] == "cancelled":
            skipped.append(order["id"])
            continue
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price = price * (1 - order["discount"])
        name = order["customer"].strip().lower()
        totals[name] = totals.get(name, 0) + price * (1 + tax_rate)
    report = []
    for name, amount in sorted(totals.items()):
        report.append({"customer": name, "amount": round(amount, 2)})
    if skipped:
        print(f"Left out {len(skipped)} cancelled orders: {skipped}")
    return report
'''
EDIT_TOKENS = 256
SHORT_REPLY_TOKENS = 32


def rules(seed, count):
    """About 22 tokens each."""
    return f"Desk {seed}. You answer questions for a museum. " + " ".join(
        f"Rule {number}: when a visitor asks about {TOPICS[(number + seed) % len(TOPICS)]}, "
        f"send them to room {100 + (number * 37 + seed) % 900}."
        for number in range(count)
    )


def system_prompt(seed):
    """About 700 tokens."""
    return rules(seed, 33)


def conversations_seconds(url, model, seed):
    """Four users at once take four turns each, under one system prompt."""

    def converse(user):
        messages = [{"role": "system", "content": system_prompt(seed)}]
        for turn in range(TURNS):
            topic = TOPICS[(2 * user + turn) % len(TOPICS)]
            messages.append({"role": "user", "content": f"Visitor {user} here. Tell me a lot about {topic}."})
            body = {"model": model, "messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
            (reply,), _ = post_all(f"{url}/v1/chat/completions", [body])
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})

    started = time.monotonic()
    with ThreadPoolExecutor(USERS) as users:
        list(users.map(converse, range(USERS)))
    return time.monotonic() - started


def edit_tokens_per_second(url, model, seed):
    """The time includes reading the prompt."""
    task = "Rename the function to total_by_customer. Change nothing else, and show all of the code."
    text = f"File orders_{seed}.py:\n```python\n{CODE}```\n{task}"
    body = {"model": model, **question(text, EDIT_TOKENS)}
    (reply,), seconds = post_all(f"{url}/v1/chat/completions", [body])
    return reply["usage"]["completion_tokens"] / seconds


def long_prompt_seconds(url, model, seed):
    """To the first token of about 4,000."""
    return first_token_seconds(url, model, [{"role": "user", "content": rules(seed, 181)}])


def first_token_seconds(url, model, messages):
    body = {"model": model, "messages": messages, "max_tokens": 1, "temperature": 0}
    return post_all(f"{url}/v1/chat/completions", [body])[1]


def percent_beside_a_busy_core(url, model, seed):
    """Of a short reply's speed on the idle machine. The other program starts 0, 0.25 or 1 s before it."""
    time.sleep(1)  # An engine that met the busy program in the last run counts its free cores again.
    idle = tokens_per_second(url, model, 1, first=seed % 8, tokens=SHORT_REPLY_TOKENS)
    with busy_core():
        time.sleep((0, 0.25, 1)[seed % 3])
        return 100 * tokens_per_second(url, model, 1, first=(seed + 1) % 8, tokens=SHORT_REPLY_TOKENS) / idle


@contextmanager
def busy_core():
    """Another program, in the client's session, that never waits."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as program:
        try:
            yield
        finally:
            program.kill()
