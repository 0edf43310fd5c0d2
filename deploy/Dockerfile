# From the repository's root: docker build -f deploy/Dockerfile -t nnhal .
# Any base with glibc, Python 3.11 or later and its venv module will do.
ARG BASE=docker.io/library/python:3.11-slim

FROM $BASE AS build
WORKDIR /src
COPY pyproject.toml requirements.lock ./
ENV UV_PYTHON=/opt/nnhal/bin/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir "$(grep ^uv== requirements.lock)" \
    && python3 -m venv --without-pip /opt/nnhal \
    && /opt/uv/bin/uv pip install -r pyproject.toml -c requirements.lock
COPY . .
RUN /opt/uv/bin/uv pip install --no-deps .

FROM $BASE
COPY --from=build /opt/nnhal /opt/nnhal
RUN install -d -o 65532 -g 65532 -m 700 /var/cache/nnhal
USER 65532:65532
ENV PATH=/opt/nnhal/bin:$PATH \
    XDG_CACHE_HOME=/var/cache/nnhal \
    NNHAL_CACHE_DIR=/var/cache/nnhal \
    NNHAL_LISTEN=0.0.0.0:50051 \
    NNHAL_HEALTH_LISTEN=0.0.0.0:50052 \
    NNHAL_DIRECT_LISTEN=50053 \
    NNHAL_LOG_FORMAT=json
VOLUME /var/cache/nnhal
EXPOSE 50051 50053
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
    CMD nnhal health --target "127.0.0.1:${NNHAL_HEALTH_LISTEN##*:}"
ENTRYPOINT ["nnhal"]
CMD ["serve"]
