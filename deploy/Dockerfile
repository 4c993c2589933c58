# One image for the server, a site and the demo. BASE needs Python 3.11 or later; a torch that it has is kept.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS pinned
COPY pyproject.toml constraints.txt /pinned/
RUN python3 -c "import tomllib; print(*tomllib.load(open('/pinned/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > /pinned/requirements.txt && rm /pinned/pyproject.toml

FROM ${BASE} AS libraries
# If it is empty or does not answer, torch comes from pip's own index, which has the CUDA build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/fedward/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY --from=pinned /pinned /pinned
COPY deploy/cpu-torch /pinned/
# The two secrets are optional: a mirror's pip.conf, and the authorities that sign its certificate.
RUN --mount=type=secret,id=pip,target=/etc/pip.conf --mount=type=secret,id=authorities \
    set -e; \
    if [ -s /run/secrets/authorities ]; then export PIP_CERT=/run/secrets/authorities; fi; \
    python3 -m venv --system-site-packages /opt/fedward; \
    if ! python -c "import torch, torchvision" 2>/dev/null; then \
        sh /pinned/cpu-torch python /pinned/constraints.txt; \
        python -m pip install --no-deps --constraint /pinned/constraints.txt torch torchvision; \
    fi; \
    grep -v -E '^torch(vision)?==' /pinned/constraints.txt > /pinned/others.txt; \
    python -m pip install --constraint /pinned/others.txt --requirement /pinned/requirements.txt; \
    python -m venv /opt/builder; \
    /opt/builder/bin/pip install hatchling

FROM libraries AS application
COPY . /source
RUN cd /source && /opt/builder/bin/hatchling build -t wheel \
    && python -m pip install --no-deps --no-index --ignore-installed --root /application dist/*.whl

FROM ${BASE}
COPY --from=libraries /opt/fedward /opt/fedward
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --no-create-home fedward && cd / && install -d -o fedward -g fedward work cache demo/server \
    $(seq -f demo/site-%02g 10)
COPY --from=application /application /
# HOME and USER let the image run under any uid, on a read-only root.
ENV PATH=/opt/fedward/bin:$PATH HOME=/tmp USER=fedward PYTHONUNBUFFERED=1 HF_HUB_DISABLE_TELEMETRY=1
# Or each of gRPC's threads keeps its own freed messages.
ENV MALLOC_ARENA_MAX=2
USER 10001:10001
WORKDIR /work
CMD ["fedward", "--help"]
