"""The forms of a chat's text, for the gateway and the workers alike. Standard library only."""
