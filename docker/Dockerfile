# From the project's root:
#   docker build -f docker/Dockerfile -t ltood .
#   docker build -f docker/Dockerfile -t ltood:cpu --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
# PyPI's torch carries its own CUDA libraries, so the host needs only the driver and NVIDIA's container toolkit.
FROM python:3.11.9-slim-bookworm

ARG TORCH_INDEX=https://pypi.org/simple
ARG UID=1000
ARG GID=1000
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility

# torch.compile needs a compiler. Debian keeps only a package's latest build, so a pin would soon fail.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/ltood
COPY docker/constraints.txt requirements.txt ./
# The constraints pin every version.
# hadolint ignore=DL3013
RUN pip install --no-deps --index-url "$TORCH_INDEX" -c constraints.txt torch torchvision \
    && pip install -c constraints.txt -r requirements.txt

COPY pyproject.toml setup.py README.md LICENSE ./
COPY ltood ltood
COPY configs configs
RUN pip install --no-deps . \
    && groupadd --non-unique --gid "$GID" ltood \
    && useradd --non-unique --no-log-init --create-home --uid "$UID" --gid "$GID" ltood \
    && install -d -o ltood -g ltood /work /work/runs /home/ltood/.cache

USER $UID:$GID
WORKDIR /work
ENTRYPOINT ["ltood"]
CMD ["--help"]
