"""Runs a Lark grammar in llguidance, with one token for each byte."""

from functools import cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from launcher.grammars.notations import Lark

END = 256
CLOSERS = b'"]}'


class Bytes:
    tokens, eos_token_id, bos_token_id = [*(bytes([byte]) for byte in range(256)), b"\xff<end>"], END, None

    def __call__(self, text):
        return list(text)


@cache
def tokenizer():
    return LLTokenizer(TokenizerWrapper(Bytes()))


def matcher_of(lark):
    matcher = LLMatcher(tokenizer(), lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def as_lark(grammar):
    lark = Lark()
    return "\n".join([f"start: {lark.item(grammar)}", *lark.rules()])


def accepts(lark, text):
    matcher = matcher_of(lark)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def random_text(lark, random, most=400):
    """A text of the grammar, or None if it did not end."""
    matcher = matcher_of(lark)
    written = []
    for _ in range(most):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()[: END + 1]) if bias]
        assert not matcher.is_error(), (bytes(written), matcher.get_error())
        weights = [12 if token == END or token in CLOSERS else 1 if token < 128 else 0.1 for token in allowed]
        (token,) = random.choices(allowed, weights)
        if token == END:
            return bytes(written).decode()
        matcher.consume_token(token)
        written.append(token)
    return None
