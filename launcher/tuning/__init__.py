"""`serve tune`, and the measuring code that it shares with the hardware check."""
