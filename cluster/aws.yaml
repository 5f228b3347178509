# ray up cluster/aws.yaml
# Set the image, the AMI and the region first. Both pools scale from zero.
# The head hands its role to the workers, which Ray's own role may not do. Once, after the first `ray up`:
#   aws iam put-role-policy --role-name ray-autoscaler-v1 --policy-name pass-role --policy-document \
#     '{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "iam:PassRole",
#       "Resource": "arn:aws:iam::YOUR_ACCOUNT:role/ray-autoscaler-v1"}]}'
cluster_name: rayft
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:  # Runs the driver, and takes no work.
    resources: {CPU: 0}
    max_workers: 0
    node_config:
      InstanceType: m6i.xlarge
      # Any Ubuntu image with Docker, NVIDIA's container toolkit and a driver for CUDA 13. Ray's default is too old.
      ImageId: &ami YOUR_AMI
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  tokenizers:
    resources: {CPU: 16}
    min_workers: 0
    max_workers: 4
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
      # Workers need S3. This is the head's profile, which Ray makes; a narrower one of your own is better.
      IamInstanceProfile: &profile {Name: ray-autoscaler-v1}
  gpus:
    resources: {CPU: 48, GPU: 4, "accelerator_type:L40S": 1}
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *ami
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

docker:
  image: YOUR_REGISTRY/rayft:0.1.0  # see Dockerfile
  container_name: rayft
  run_options: [--ulimit nofile=65536:65536]
# The image has everything. Ray's defaults for these would install a nightly build.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard takes jobs, so it stays on loopback. `ray dashboard` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
