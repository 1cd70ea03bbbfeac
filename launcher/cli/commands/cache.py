"""serve cache"""

from dataclasses import asdict
from typing import Annotated

import typer

from launcher.cli.options import Session, with_settings
from launcher.cli.output import show, show_table
from launcher.errors import suggest, usage_error
from launcher.units import size


@with_settings()
def cache(
    session: Session,
    names: Annotated[list[str] | None, typer.Argument(help="Only these entries, or these kinds.")] = None,
    clean: Annotated[bool, typer.Option("--clean", help="Remove those that are not in use.")] = False,
) -> None:
    """List prepared models, engines, downloads, tunings and measurements, with their sizes."""
    from launcher.provisioning.cleanup import DOWNLOADED, KINDS, SHARED, UNFINISHED, list_entries, remove

    entries = list(list_entries(session.settings.home))
    known = {*KINDS.values(), UNFINISHED, DOWNLOADED, SHARED, *(entry.name for entry in entries)}
    for name in set(names or ()) - known:
        raise usage_error(f"The cache has nothing called {name}.", suggest(name, known))
    entries = [entry for entry in entries if not names or entry.kind in names or entry.name in names]
    rows = []
    listed = []
    for entry in entries:
        is_spared = clean and entry.kind == DOWNLOADED and not names  # The store may be gone.
        is_shared = entry.kind == SHARED
        is_removed = clean and not is_spared and not is_shared and remove(entry.path)
        state = "in use" if entry.in_use else ""
        if is_spared:
            state = state or "kept unless it is named"
        elif clean and is_shared:
            state = state or "kept: use `serve rm`"
        rows.append((entry.kind, entry.name, size(entry.bytes), "removed" if is_removed else state))
        listed.append({**asdict(entry), "path": str(entry.path), "removed": is_removed})
    nothing = f"Nothing in {session.settings.home}."
    session.answer({"entries": listed}, lambda: show_table(rows) if rows else show(nothing))
