"""From facts to a Plan. Only gather.py reads the machine and the model; the rest is pure."""
