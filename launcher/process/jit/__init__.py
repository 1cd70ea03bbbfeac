"""Guards the locks that torch takes while it compiles extensions. docs/troubleshooting.md has the rules."""
