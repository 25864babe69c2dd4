# CUDA 13 and vLLM 0.36:    docker build -t fleet .
# CUDA 12.9 and vLLM 0.32:  docker build -t fleet --build-arg VLLM_TAG=v0.32.0-cu129 --build-arg EXTRA=cu12 .
ARG VLLM_TAG=v0.36.0
FROM vllm/vllm-openai:${VLLM_TAG}

ARG EXTRA=cu13
WORKDIR /opt/fleet
COPY pyproject.toml README.md ./
COPY pins pins
COPY fleet fleet
COPY configs configs
# The image's vLLM, torch and CUDA libraries stay as the makers built them. What we need is pinned.
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
RUN uv pip list --system --format freeze | cut -d= -f1 \
      | grep -iE '^(vllm|torch|triton|flashinfer|nvidia|cuda)' > built.txt \
    && uv pip install --system --no-cache --excludes built.txt --constraints "pins/${EXTRA}.txt" ".[${EXTRA}]"
COPY jobs jobs

# The base image starts vLLM's own server.
ENTRYPOINT []
CMD ["fleet", "run", "configs/local.yaml"]
