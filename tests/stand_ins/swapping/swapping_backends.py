"""Engines that sleep or save where the real ones need a card, or never fail."""

import os
from dataclasses import replace

from launcher.backends.vllm import Vllm, sleep_mode
from scripted_backends import Scripted

from launcher.backend import GIB, Conversation, Sleep


class Sleepy(Scripted):
    """The scripted engine answers any route, unless SIGUSR1 has broken it."""

    name = "sleepy"

    def launch(self, job, support, setup, site):
        sleep = Sleep(
            "/sleep",
            "/wake",
            int(os.environ["SLEEPER_GIB"]) * GIB,
            host_bytes=int(os.environ["COPY_GIB"]) * GIB,
        )
        return replace(super().launch(job, support, setup, site), sleep=sleep)


class DeadlyFiles:
    def held(self, call):
        return [Conversation(0, 0)]

    def save(self, call, conversation, file):
        file.write_text("state")
        return True

    def restore(self, call, files):
        return [call("/restore", {"exit": True}) for _ in files]


class Forgetful(Scripted):
    """It dies of any file that it is to restore."""

    name = "forgetful"

    def launch(self, job, support, setup, site):
        return replace(super().launch(job, support, setup, site), conversations=DeadlyFiles())


class SleepyVllm(Vllm):
    """The real vLLM on a CPU, with our routes. Its scheduler sleeps, and its worker moves no weights."""

    name = "sleepy-vllm"

    def launch(self, job, support, setup, site):
        launch = super().launch(job, support, setup, site)
        sleep = Sleep(sleep_mode.SLEEP_ROUTE, sleep_mode.WAKE_ROUTE, device_bytes=0, host_bytes=GIB)
        return replace(launch, command=(*launch.command, *sleep_mode.ROUTES), sleep=sleep)
