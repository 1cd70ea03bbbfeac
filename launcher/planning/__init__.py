"""From facts to a Plan. All of it is pure: facts/ reads the machine and the model."""
