# From the repository's root: docker build -f k8s/Dockerfile -t dinex:0.5.0 .
FROM python:3.14-slim

# vLLM compiles Triton kernels, KubeRay's probes call wget, and REP reads WordNet. Ray's launcher
# copies files into the container with rsync, and its autoscaler reaches new nodes by SSH.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        build-essential openssh-client procps rsync wget wordnet-base \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/dinex
COPY pyproject.toml README.md ./
COPY dinex dinex
COPY jobs jobs
# The manifests' rayVersion must be this one. torch's own wheel brings CUDA.
RUN pip install --no-cache-dir ".[deepspeed,vllm]" "ray[default]==2.61.0" boto3

# The mounted token's directory must belong to this user, as the host's first user owns the token.
RUN useradd --create-home --uid 1000 dinex && install -d -o dinex /home/dinex/.ray
USER 1000
WORKDIR /home/dinex
# Ray's launcher reads HOME from the image, to mount the token and the cluster's configuration.
ENV HOME=/home/dinex
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" VLLM_NO_USAGE_STATS=1
