"""The table of what only `scripts/test --all` runs. With a stale entry, the default run would silently grow."""

from pathlib import Path

from support.selection import LONGEST_FILES, ONLY_WITH_ALL

TESTS = Path(__file__).parent


def test_it_names_only_what_exists():
    assert [file for file in (*ONLY_WITH_ALL, *LONGEST_FILES) if not (TESTS / file).exists()] == []
    stale = [
        (file, part)
        for file, parts in ONLY_WITH_ALL.items()
        for part in parts
        if part.lstrip("[") not in (TESTS / file).read_text()
    ]
    assert stale == []
