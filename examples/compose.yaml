# One model on an NVIDIA GPU. In this folder:
#   mkdir -m 700 secrets && openssl rand -hex 24 > secrets/api-key && chmod 644 secrets/api-key
#   docker compose up --detach --wait
# The container's own user must read the key, so it is the folder that keeps others out.
# For a CPU, remove `args` and `deploy`.
services:
  stoker:
    build:
      context: ..
      args:
        ENGINES: vllm
        PROFILE: l4 # your card, from `serve profiles`
        COMPILER: "yes"
    image: stoker
    pull_policy: build
    command: [run, HuggingFaceTB/SmolLM2-1.7B-Instruct, --api-key-file, /run/secrets/api-key]
    environment:
      HF_TOKEN: # from your shell, if it is set there
    secrets: [api-key]
    ports: ["8000:8000"]
    volumes: ["cache:/cache"]
    shm_size: 2gb
    restart: unless-stopped
    stop_grace_period: 90s # --drain-timeout, and a minute for the engine to end
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - >-
          import http.client, sys;
          server = http.client.HTTPConnection("127.0.0.1", 8000);
          server.request("GET", "/readyz");
          sys.exit(server.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      start_period: 1h # a first download; the first success ends it
    logging:
      driver: local # which rotates, unlike the default
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

secrets:
  api-key:
    file: secrets/api-key

volumes:
  cache:
