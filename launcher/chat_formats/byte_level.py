"""How a byte-level tokenizer spells bytes: a printable one as itself, and the others from U+0100 on."""

_HIDDEN = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
LETTER_OF_BYTE = {byte: chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)}
BYTE_OF_LETTER = {letter: byte for byte, letter in LETTER_OF_BYTE.items()}
