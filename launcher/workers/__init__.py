"""Workers that several engines need, and code that all workers share.

A worker is a module with `main(arguments)`, run by a Python that need not have Stoker installed. It may
import the standard library, its engine, its own package, `launcher.workers`, `launcher.chat_formats` and
`launcher.grammars`.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
