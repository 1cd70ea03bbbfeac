"""The built-in engines. Each states only its differences; launcher.backend is all that they import."""
