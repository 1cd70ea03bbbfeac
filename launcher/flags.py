"""Writes command-line flags, for engines and for Stoker itself."""


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def options(**values: object) -> tuple[str, ...]:
    """Flags from keywords. True is a switch, None and False are left out, and a tuple is joined by commas."""
    words: list[str] = []
    for name, value in values.items():
        flag = flag_of(name)
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            # A user's text that starts with a dash must not be read as a flag.
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return tuple(words)
