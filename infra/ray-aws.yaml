# The same cluster on plain EC2 machines, for Ray's launcher: ray up infra/ray-aws.yaml
cluster_name: orbit
# `ray up` sends ~/.ray/auth_token to every node, and makes one if there is none.
auth_mode: token
max_workers: 24
# Start all the nodes that a run asks for at once. Ray's default only doubles them in each round.
upscaling_speed: 1000
idle_timeout_minutes: 2

provider:
  type: aws
  region: eu-central-1
  # Nodes need no public address. Run `ray up` inside the VPC, or over a VPN.
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR-REGISTRY/orbitlib:YOUR-TAG
  container_name: orbit
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    # Drivers run here, and no shard may compete with them.
    resources: {CPU: 0}
    # Ray does not tell a driver what its autoscaler can start. This makes `auto` ask for GPUs.
    labels: {orbitlib/scales-gpus: "true"}
    node_config:
      <<: &machine
        # Ubuntu with Docker, NVIDIA's container toolkit and a driver for CUDA 13.
        ImageId: YOUR-AMI
        SubnetIds: [YOUR-SUBNET]
        # Without a group of your own, Ray makes one that opens SSH to the world.
        SecurityGroupIds: [YOUR-SECURITY-GROUP]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: YOUR-HEAD-PROFILE}

  spot-gpu:
    min_workers: 0
    max_workers: 16
    # Decoding 1,000 images a second takes about six cores, and two of EC2's CPUs are one core.
    resources: {CPU: 16, GPU: 1}
    # CPU jobs stay off these nodes, which can then be given back.
    labels: {orbitlib/gpu-work-only: "true"}
    docker:
      worker_run_options: ["--gpus all"]
    node_config:
      <<: *machine
      InstanceType: g5.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: YOUR-WORKER-PROFILE}

  # CPU jobs run here. If you remove this type, remove the GPU nodes' label too.
  spot-cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    node_config:
      <<: *machine
      InstanceType: m6i.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: YOUR-WORKER-PROFILE}

# These run on each host before the image is pulled: `docker login` to a private registry goes here.
initialization_commands: []
# The image is complete. Ray's defaults would install packages into it.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
