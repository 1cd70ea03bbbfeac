"""The real clients, against both real engines."""

import json
import subprocess
import sys

import openai
import pytest
from huggingface_hub import InferenceClient
from support.commands import QUESTION, ROOT, Server
from support.engines import WITH_ENGINES, cached_environment

pytestmark = pytest.mark.slow

TEXT_GENERATION = """
import asyncio, json, sys
from text_generation import AsyncClient, Client, errors
from text_generation.types import Message

prompt, asked = "Monday, Tuesday,", dict(messages=[Message(role="user", content="What is the capital of France?")], temperature=0)
client, later = Client(sys.argv[1], timeout=120), AsyncClient(sys.argv[1], timeout=120)

async def asynchronously():
    return [
        (await later.generate(prompt, max_new_tokens=3)).generated_text,
        "".join([event.token.text async for event in later.generate_stream(prompt, max_new_tokens=3)]),
        (await later.chat(**asked)).choices[0].message.content,
        "".join([chunk.choices[0].delta.content or "" async for chunk in await later.chat(**asked, stream=True)]),
    ]

plain = [
    client.generate(prompt, max_new_tokens=3).generated_text,
    "".join(event.token.text for event in client.generate_stream(prompt, max_new_tokens=3)),
    client.chat(**asked).choices[0].message.content,
    "".join(chunk.choices[0].delta.content or "" for chunk in client.chat(**asked, stream=True)),
]
stopped = client.generate(prompt, stop_sequences=["Thursday"]).details
try:
    client.generate("word " * 9000)
except errors.ValidationError:
    print(json.dumps([plain, asyncio.run(asynchronously()), stopped.finish_reason, stopped.tokens[0].id]))
"""


@pytest.fixture(scope="module", params=["transformers", "llamacpp"])
def server(request, smollm, smollm_gguf):
    model = smollm_gguf if request.param == "llamacpp" else smollm
    with Server(model, "--backend", request.param, env=WITH_ENGINES) as running:
        yield running


def test_text_generation(server):
    python = cached_environment("text-generation", ["text-generation==0.7.0"])
    output = subprocess.run([python, "-c", TEXT_GENERATION, server.url], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    expected = [" Wednesday, Thursday"] * 2 + ["The capital of France is Paris."] * 2
    assert json.loads(output.stdout) == [expected, expected, "stop_sequence", 15083]
    assert "Wednesday" in subprocess.check_output(
        [python, ROOT / "examples/tgi_client.py", server.url], text=True
    )


def test_huggingface_hub(server):
    client = InferenceClient(base_url=server.url, token="none")
    assert client.text_generation("Monday, Tuesday,", max_new_tokens=3) == " Wednesday, Thursday"
    assert list(client.text_generation("Monday, Tuesday,", max_new_tokens=3, stream=True)) == [
        " Wednesday",
        ",",
        " Thursday",
    ]
    assert client.text_generation("Monday,", max_new_tokens=2, details=True).details.tokens[0].logprob < 0
    grammar = {"type": "json", "value": {"const": {"day": "Sunday"}}}
    assert json.loads(client.text_generation("Monday,", grammar=grammar)) == {"day": "Sunday"}
    chunks = client.chat_completion(QUESTION, temperature=0, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_openai(server):
    assert "Paris" in subprocess.check_output(
        [sys.executable, ROOT / "examples/openai_client.py", server.url], text=True
    )
    assert (
        server.client.completions.create(model="m", prompt="Monday, Tuesday,", temperature=0, max_tokens=1)
        .choices[0]
        .text
        == " Wednesday"
    )
    with pytest.raises(openai.BadRequestError):
        server.client.chat.completions.create(model="m", messages=[])
    with pytest.raises(openai.NotFoundError):
        server.client.files.list()
