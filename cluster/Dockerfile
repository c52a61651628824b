# One image for the head and the workers. Build it from the repository root:
#   docker build -f cluster/Dockerfile -t tiif-ray:0.1.0 .
# The CUDA libraries come with the torch and vLLM wheels, and the driver comes from the host.
FROM python:3.14-slim-trixie

# torch.compile and Triton need a compiler, and KubeRay's health probes need wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/tiif-ray
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY tiif_ray tiif_ray
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --constraint constraints.txt '.[vllm]'
COPY jobs jobs

# Process group cleanup kills vLLM's engine subprocess, and frees its GPU memory, with the judge.
ENV RAY_process_group_cleanup_enabled=true \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# These ids are the securityContext of cluster/rayjob.yaml.
RUN groupadd --gid 1000 evaluator && useradd --uid 1000 --gid 1000 --create-home evaluator
USER 1000:1000
