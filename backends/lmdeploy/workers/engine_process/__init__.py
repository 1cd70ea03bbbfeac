"""Put on sys.path, this folder reaches the process that lmdeploy spawns for its engine."""
