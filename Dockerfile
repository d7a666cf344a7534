# docker build -t REGISTRY/tercet:1 .
# The wheels of torch and vLLM bring CUDA's libraries. The machine provides the driver.
FROM python:3.12-slim-bookworm

# A compiler for Triton and torch.compile, git for environments, and math-python's sandbox.
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential git bubblewrap tini \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv \
    && useradd --uid 1000 --create-home tercet

WORKDIR /app
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 PATH=/app/.venv/bin:/usr/local/nvidia/bin:$PATH
# Where some clusters mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY pyproject.toml README.md LICENSE ./
RUN uv sync --no-dev --no-install-project
COPY . .
RUN uv sync --no-dev && install -d -o tercet outputs

USER 1000
ENTRYPOINT ["tini", "--", "rl"]
