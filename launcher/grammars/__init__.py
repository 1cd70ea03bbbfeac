"""Compiles JSON schemas, regexes and choices into one grammar, which is written out for each engine.

The engines' own converters each drop other keywords. This package uses only the standard library, since
workers import it too. Where a grammar cannot be exact, it allows less than the schema, and never more.
"""
