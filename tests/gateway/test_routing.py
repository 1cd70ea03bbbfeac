"""Which of several models a name reaches."""

import pytest

from launcher.backend.api import HttpError
from launcher.config import Settings
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.routing import Router
from launcher.report import Reporter
from launcher.workspace import Workspace


def reached(name, task="generate"):
    workspace = Workspace(Settings(), Reporter())
    proxies = [EngineProxy(each, {}, workspace) for each in ("team/Chat", "folder", "a/twin", "b/twin")]
    for proxy in proxies:
        proxy.task = task
    try:
        return Router(proxies).find(name).name
    except HttpError as error:
        return error.status


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("TEAM/chat", "team/Chat"),
        ("chat", "team/Chat"),
        ("/models/folder/", "folder"),
        ("b/twin", "b/twin"),
        ("twin", 404),
        ("another-team/Chat", 404),
    ],
)
def test_an_owner_may_be_left_out_but_not_changed(name, expected):
    assert reached(name) == expected


def test_no_name_is_unknown_before_the_models_files_are_read():
    assert reached("its-final-name", task=None) == 503
