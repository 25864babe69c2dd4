# CUDA 12.9 and vLLM 0.32:  docker build -t fleet .
# CUDA 13 and vLLM 0.35:    docker build -t fleet --build-arg VLLM_TAG=v0.35.0 --build-arg EXTRA=cu13 .
ARG VLLM_TAG=v0.32.0-cu129
FROM vllm/vllm-openai:${VLLM_TAG}

ARG EXTRA=cu12
WORKDIR /opt/fleet
COPY pyproject.toml README.md ./
COPY fleet fleet
COPY configs configs
# The image's vLLM and torch satisfy the extra, so they stay as the makers built them.
RUN uv pip install --system --no-cache ".[${EXTRA}]"
COPY jobs jobs

# The base image starts vLLM's own server.
ENTRYPOINT []
CMD ["fleet", "run", "configs/local.yaml"]
