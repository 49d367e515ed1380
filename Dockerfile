FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY opforge opforge
COPY ops ops
COPY workers workers
COPY service service
COPY migrations migrations
# As constraints, the lock pins every version and adds none of the development tools.
RUN python -m venv /opt/opforge && /opt/opforge/bin/pip install --no-cache-dir --constraint requirements.lock '.[pipelines]'

FROM python:3.11-slim-bookworm
# For verifying builds for other CPUs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        qemu-user libc6-amd64-cross libc6-arm64-cross libc6-armhf-cross libc6-riscv64-cross \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/opforge /opt/opforge
RUN useradd --uid 10001 --home-dir /data --no-create-home opforge && install -d -o opforge -g opforge -m 700 /data
ENV PATH=/opt/opforge/bin:$PATH OPFORGE_HOME=/data
USER 10001
VOLUME /data
EXPOSE 8000
CMD ["opforge", "serve", "--host", "0.0.0.0", "--port", "8000"]
