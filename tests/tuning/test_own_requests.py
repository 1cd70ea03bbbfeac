"""The file of `serve tune --requests`."""

import json

import pytest

from launcher.errors import StokerError
from launcher.tuning.own_requests import read_requests

CHAT = {"model": "gpt", "stream": True, "messages": [{"role": "user", "content": "Grüß\u2028dich"}]}
COMPLETION = {"prompt": "Once upon", "max_tokens": 5, "temperature": 1}
LINES = [json.dumps(request, ensure_ascii=False) for request in (CHAT, COMPLETION)]
ANSWERED = CHAT | {"messages": [*CHAT["messages"], {"role": "assistant", "content": "Hello"}]}


def bodies(tmp_path, data):
    (path := tmp_path / "requests.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
    return [request.body("7.", most_tokens=64) for request in read_requests(path)]


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES),
        "\r\n\r\n".join(["", *LINES, ""]).encode("utf-8-sig"),
        "\r\n".join(LINES).encode("utf-16"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        "\n".join(LINES).replace(": 5,", ': "5.0",'),
        ",\n".join([*LINES, ""]),
        json.dumps([CHAT, COMPLETION], indent=2),
        "\n".join(json.dumps(request, indent=2) for request in (CHAT, COMPLETION)),
        "\n".join(json.dumps({"custom_id": "1", "body": request}) for request in (CHAT, COMPLETION)),
        f"{json.dumps(ANSWERED)}\n{LINES[1]}",
        f"{json.dumps(CHAT['messages'])}\n{LINES[1]}",
        f"{json.dumps(CHAT['messages'][0]['content'])}\n{LINES[1]}",
    ],
)
def test_the_ways_that_people_save_requests(tmp_path, data):
    assert bodies(tmp_path, data) == [
        {"messages": [{"role": "user", "content": "7. Grüß\u2028dich"}], "max_tokens": 64, "temperature": 0},
        {"prompt": "7. Once upon", "max_tokens": 5, "temperature": 0},
    ]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("\n \n", "has no requests"),
        (f'{LINES[1]}\n\n{{"prompt": "secret', "Line 3 of"),
        (f'{LINES[1]}\n{{"text": "secret"}}', "line 2 of"),
        ('{"messages": ["secret"]}', '"role"'),
        ("[1, 2]", "item 1 at line 1"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ('{"prompt": "secret é"}'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_its_line_without_a_quote(tmp_path, data, expected):
    with pytest.raises(StokerError) as raised:
        bodies(tmp_path, data)
    assert expected in raised.value.message
    assert "secret" not in raised.value.message + raised.value.fix
