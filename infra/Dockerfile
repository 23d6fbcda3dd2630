# One image for the head, the CPU workers and the GPU workers. From the repository's root:
#   docker build -f infra/Dockerfile -t REGISTRY/orbitlib:TAG .
FROM python:3.11-slim-bookworm

# gcc and libc6-dev build the CPU kernel at first use, for the processor that the node has.
# `ray up` needs openssh-client and rsync, and the probes of older KubeRay releases need wget.
# rasterio's wheel is linked to libexpat1, and does not bring it.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libexpat1 openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment: Ray starts commands in login shells, which reset PATH.
# torch's wheel brings CUDA with it. boto3 is for the head's autoscaler under `ray up`.
RUN pip install --no-cache-dir \
    torch==2.14.1 torchvision==0.29.1 "ray[default]==2.61.0" prefect==3.9.8 boto3
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[e57,hf]"

# `ray up` mounts the token under ~/.ray, owned by the host's first user, who has this id.
RUN useradd --create-home --uid 1000 orbit && install -d -o orbit /home/orbit/.ray
USER 1000
WORKDIR /home/orbit

# GKE mounts the GPU's driver at this LD_LIBRARY_PATH.
ENV HOME=/home/orbit \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    DO_NOT_TRACK=1

# No ENTRYPOINT: `ray up` runs the image with a command of its own.
CMD ["orbit", "--help"]
