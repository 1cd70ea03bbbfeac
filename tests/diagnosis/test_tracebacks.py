"""The exception that ended an engine is shown, and not one that it survived or one that only follows."""

import pytest

from launcher.diagnosis import diagnose_text, fatal_exception

FRAMES = 'Traceback (most recent call last):\n  File "toy.py", line 1, in load\n    load()\n'
SURVIVED = f"Module toy was found but failed to import\n{FRAMES}ModuleNotFoundError: No module named 'toy'\n"
CHAINED = f"\nDuring handling of the above exception, another exception occurred:\n\n{FRAMES}ImportError: cannot import name 'x'\n"
PARENT = FRAMES * 5 + "RuntimeError: Engine core initialization failed. See root cause above."


@pytest.mark.parametrize("survived", [SURVIVED, SURVIVED + CHAINED])
def test_a_traceback_that_was_survived_is_no_cause(survived):
    assert diagnose_text(survived + PARENT) is None
    assert diagnose_text(survived.partition("\n")[2] + PARENT).cause.id == "dependency-conflict"
    fatal = f"{survived}{FRAMES}ImportError: cannot import name 'fatal'"
    assert diagnose_text(fatal).evidence == ("ImportError: cannot import name 'fatal'",)


def test_the_fatal_exception_is_the_childs():
    childs = "(EngineCore pid=7) ERROR 01-02 [core.py:1] ZeroDivisionError: division by zero"
    assert fatal_exception(f"{FRAMES}{childs}\n{SURVIVED}{PARENT}".splitlines()) == childs
