"""Write this process's stacks to STOKER_STACK_FILE on SIGURG, a signal that other programs ignore."""

import contextlib
import faulthandler
import importlib.machinery
import importlib.util
import os
import signal
import sys

with contextlib.suppress(OSError, KeyError):
    stack_file = os.open(os.environ["STOKER_STACK_FILE"], os.O_WRONLY | os.O_APPEND)
    faulthandler.register(signal.SIGURG, stack_file, all_threads=True)

# This file shadows the environment's own sitecustomize, so run that one too.
elsewhere = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
if hidden and hidden.loader:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
