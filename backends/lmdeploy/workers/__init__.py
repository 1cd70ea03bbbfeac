"""Code that runs in the environment of lmdeploy."""
