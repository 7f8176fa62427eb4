# `ray up cluster/on-premises.yaml`, from the repository's root, for hosts that you reach by SSH.
# Each needs Python 3.14, and a GPU host its NVIDIA driver. docs/clusters.md has the steps.
cluster_name: dinex

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: dinex

min_workers: 2
max_workers: 2

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/source/dinex: ./dinex
  ~/source/pyproject.toml: ./pyproject.toml
  ~/source/README.md: ./README.md
rsync_exclude: ["**/.env*", "**/__pycache__"]

setup_commands:
  - python3.14 -m venv ~/venv
  - ~/venv/bin/pip install "$HOME/source[deepspeed,vllm]" "ray[default]==2.61.0"
  - grep -q venv/bin/activate ~/.bashrc || echo '. ~/venv/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
