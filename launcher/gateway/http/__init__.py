"""HTTP towards clients: connections, access, request bodies and streams."""
