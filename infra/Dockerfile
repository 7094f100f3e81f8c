# The image of kuberay.yaml. In the repository's root: docker build --platform linux/amd64 -f infra/Dockerfile .
FROM python:3.12-slim-bookworm

# KubeRay's probes run wget, and sandboxes need bubblewrap.
RUN apt-get update && apt-get install -y --no-install-recommends wget bubblewrap \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv==0.13.15

# Into the image's own Python, since KubeRay may start Ray from a login shell, which resets PATH.
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 RAY_worker_niceness=0 RAY_USAGE_STATS_ENABLED=0
WORKDIR /opt/slicerl
COPY pyproject.toml README.md ./
# The pattern also takes requirements.txt, if there is one.
COPY infra/install.sh infra/install_sandbox.sh infra/*.txt infra/
COPY submodules submodules
COPY src src
# Such as `--build-arg EXTRAS="gym verifiers"`.
ARG EXTRAS=""
RUN sh infra/install.sh $EXTRAS
