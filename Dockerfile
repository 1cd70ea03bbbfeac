# docs/deployment.md explains the arguments, and `serve k8s` prints the ones that match a plan.
# BASE is a Debian or Ubuntu image with Python 3.10 or later.
ARG BASE=python:3.11-slim

FROM ${BASE} AS system
USER root
# Triton compiles at run time, so the GPU engines need COMPILER=yes.
ARG COMPILER=
# llama.cpp on an AMD or Intel GPU needs VULKAN=yes, for Mesa's drivers.
ARG VULKAN=
# `serve k8s --router` needs ROUTER=yes, for HAProxy. The release of BASE fixes its version.
ARG ROUTER=
ARG ENGINES=transformers
RUN packages="${COMPILER:+g++ python3-dev}${VULKAN:+ mesa-vulkan-drivers}${ROUTER:+ haproxy}"; \
    case "$ENGINES" in *llamacpp*) packages="$packages libgomp1" ;; esac; \
    if [ -n "$packages" ]; then \
        apt-get update && apt-get install -y --no-install-recommends $packages && rm -rf /var/lib/apt/lists/*; \
    fi

FROM system AS build
ARG ENGINES=transformers
RUN case "$ENGINES" in *llamacpp*) apt-get update && apt-get install -y --no-install-recommends g++ ;; esac
COPY . /source
RUN python3 -m venv /opt/stoker/launcher && /opt/stoker/launcher/bin/pip install --no-cache-dir /source
# The build sees no accelerator, so a profile says which one to install for.
ARG PROFILE=
ARG INSTALL_OPTIONS=
# A CPU torch, for pickles, where the engine brings none that is safe to read them with.
ARG CONVERTER=
# peft, to merge adapters.
ARG ADAPTERS=
ENV STOKER_HOME=/opt/stoker/home PATH=/opt/stoker/launcher/bin:$PATH
WORKDIR /source
# With no profile, llama.cpp would be built for this very CPU. With any, it runs on all of this architecture.
RUN for engine in $ENGINES; do \
        profile=$PROFILE; \
        if [ -z "$profile" ] && [ "${engine%%,*}" = llamacpp ]; then \
            profile=/tmp/builder.toml; serve doctor --save-profile "$profile" > /dev/null; \
        fi; \
        serve install $(echo "$engine" | tr , " ") ${profile:+--profile "$profile"} $INSTALL_OPTIONS || exit; \
    done; \
    if [ -n "$CONVERTER" ]; then serve install transformers || exit; fi; \
    if [ -n "$ADAPTERS" ]; then serve install peft || exit; fi; \
    mkdir -p "$STOKER_HOME" && cd "$STOKER_HOME" && rm -rf packages logs locks && chmod -R a+rX /opt/stoker

FROM system
COPY --from=build /opt/stoker /opt/stoker
RUN mkdir -m 1777 /cache
# USER is for libraries that look the user up: any uid may run this, with or without a passwd entry.
ENV STOKER_SHARED_HOME=/opt/stoker/home STOKER_HOME=/cache/stoker HF_HOME=/cache/huggingface STOKER_HOST=0.0.0.0 \
    HOME=/tmp USER=stoker PATH=/opt/stoker/launcher/bin:$PATH
# GKE mounts NVIDIA's driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001:10001
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["/opt/stoker/launcher/bin/stoker"]
