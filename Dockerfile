# docker build -t speedrun .
# docker run --gpus all --ipc host -v "$PWD/data/fineweb10B:/speedrun/data/fineweb10B" -v "$PWD/runs:/speedrun/runs" \
#   speedrun ./run.sh --log-dir runs/logs --checkpoint-dir runs/checkpoints --resume
FROM python:3.15-slim

# torch brings its own CUDA libraries, and NVIDIA's container toolkit adds the driver and nvidia-smi.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

# torch.compile needs a C compiler. The image has Python's headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends build-essential \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /speedrun
COPY . .
RUN PIP_NO_CACHE_DIR=1 ./run.sh help

ENV TORCHINDUCTOR_CACHE_DIR=/speedrun/runs/compiled
CMD ["./run.sh"]
