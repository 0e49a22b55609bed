# Targets: serve (the default), sagemaker, vertex, trainer, torchserve and cuda.
# BASE is any Debian image with Python 3.14.
ARG BASE=docker.io/library/python:3.14-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY convserve convserve
COPY handlers handlers
COPY training training
ARG EXTRAS=
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install ".[recordings${EXTRAS:+,$EXTRAS}]"

FROM build AS build-serve
RUN /opt/venv/bin/pip uninstall --yes pip setuptools

FROM build AS build-vertex
# PyArrow copies the models from Cloud Storage.
RUN /opt/venv/bin/pip install '.[tables]' && /opt/venv/bin/pip uninstall --yes pip setuptools

FROM build AS build-cpu
# Empty takes PyPI's torch, which brings several gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN /opt/venv/bin/pip install ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} '.[train,torchserve]'

FROM build AS build-cuda
RUN /opt/venv/bin/pip install '.[train,torchserve]'

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --create-home convserve \
    && install -d -o convserve /work /work/model_store /work/runs
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 CONVSERVE_HOST=0.0.0.0
WORKDIR /work
EXPOSE 8080 8081 8082
ENTRYPOINT ["convserve"]

FROM runtime AS runtime-java
# Slim images have no man folder, and Java's install fails without one.
RUN mkdir -p /usr/share/man/man1 \
    && apt-get update \
    && apt-get install --yes --no-install-recommends default-jre-headless \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS trainer
COPY --from=build-cpu /opt/venv /opt/venv
USER 10001
CMD ["demo", "--no-serve"]

FROM runtime-java AS torchserve
COPY --from=build-cpu /opt/venv /opt/venv
USER 10001
CMD ["torchserve"]

# torch's wheels carry CUDA, so the host supplies only the driver. It runs either server.
FROM runtime-java AS cuda
COPY --from=build-cuda /opt/venv /opt/venv
ENV CONVSERVE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
CMD ["serve"]

# These two platforms check who calls them, and pass no key on. Elsewhere, use the serve image.
# SageMaker expects root, which owns the files that it unpacks.
FROM runtime AS sagemaker
COPY --from=build-serve /opt/venv /opt/venv
ENV SAGEMAKER_BIND_TO_PORT=8080 CONVSERVE_NO_AUTH=true
CMD ["serve"]

FROM runtime AS vertex
COPY --from=build-vertex /opt/venv /opt/venv
ENV CONVSERVE_NO_AUTH=true
USER 10001
CMD ["serve"]

FROM runtime AS serve
COPY --from=build-serve /opt/venv /opt/venv
USER 10001
HEALTHCHECK --interval=10s --start-period=20s CMD ["python3", "-m", "convserve.server.healthcheck"]
CMD ["serve"]
