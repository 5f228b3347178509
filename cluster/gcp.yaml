# ray up cluster/gcp.yaml
# Set the image, the project (twice) and the zone first. Both pools scale from zero.
cluster_name: rayft
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:  # Runs the driver, and takes no work.
    resources: {CPU: 0}
    max_workers: 0
    node_config:
      machineType: n2-standard-4
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            # Any image with Docker, NVIDIA's container toolkit and a driver for CUDA 13.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
  tokenizers:
    resources: {CPU: 16}
    min_workers: 0
    max_workers: 4
    node_config:
      machineType: n2-highcpu-16
      disks: *disk
      # Workers need Cloud Storage. This is the head's account, which Ray makes; a narrower one of your own is better.
      serviceAccounts: &account
        - email: ray-autoscaler-sa-v1@YOUR_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
  gpus:
    resources: {CPU: 48, GPU: 4, "accelerator_type:L4": 1}
    min_workers: 0
    max_workers: 8
    node_config:
      machineType: g2-standard-48
      disks: *disk
      serviceAccounts: *account
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE}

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
