"""serve rm MODEL"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import Session, with_settings
from launcher.cli.output import show, show_table
from launcher.errors import StokerError
from launcher.units import size

if TYPE_CHECKING:
    from launcher.provisioning.removal import Removal


@with_settings("hub")
def remove(
    session: Session,
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As `serve list` shows them.")],
) -> None:
    """Remove each MODEL's download and Stoker's copies of it. Files of yours or of other programs stay."""
    from launcher.provisioning.removal import remove_model

    documents: list[dict[str, Any]] = []
    for name in dict.fromkeys(names):
        try:
            removal = remove_model(name, session)
        except StokerError as error:
            error.details["models"] = documents  # These are gone already.
            raise
        documents.append(removal.to_json())
        if not session.invocation.wants_json:
            _show(removal)
    freed = sum(document["freed_bytes"] for document in documents)
    session.answer({"models": documents, "freed_bytes": freed}, lambda: None)


def _show(removal: "Removal") -> None:
    what = f"what Stoker kept of {removal.model}" if removal.left else removal.model
    show(f"Removed {what}, and freed {size(removal.freed_bytes)}.")
    show_table([(f"  {each.kind}", size(each.bytes), str(each.path)) for each in removal.removed])
    for left in removal.left:
        show(f"Left {left.path}: {left.reason}. {left.advice}")
