# `ray up cluster/aws.yaml`, from the repository's root. docs/clusters.md has the steps.
cluster_name: dinex
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# The image of k8s/Dockerfile, in a registry that the nodes can pull from.
docker:
  image: dinex:0.5.0
  container_name: dinex
  worker_run_options: [--gpus=all, --ulimit=nofile=65536:65536]
  head_run_options: [--ulimit=nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs the driver, and no worker.
    node_config:
      InstanceType: m6i.xlarge
      # AWS's current base image with Docker and an NVIDIA driver. torch needs version 580 or later.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # aws-iam.yaml creates both profiles. Ray's default could start no worker, and has every bucket.
      IamInstanceProfile: {Name: dinex-head}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *image
      IamInstanceProfile: {Name: dinex-worker}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

# The image has everything. Empty lists stop Ray from installing its own defaults.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
