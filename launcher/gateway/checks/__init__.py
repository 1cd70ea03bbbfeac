"""Validates a client's fields, and makes a `Request` of them that the engine can honour."""
