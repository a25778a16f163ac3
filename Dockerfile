# docker build -t speedrun .
# docker run --gpus all --ipc host -v "$PWD/data/fineweb10B:/speedrun/data/fineweb10B" -v "$PWD/runs:/speedrun/runs" \
#   speedrun ./run.sh --log-dir runs/logs --checkpoint-dir runs/checkpoints --resume
FROM nvidia/cuda:13.0.2-base-ubuntu24.04

# torch brings its own CUDA libraries; torch.compile needs a C compiler and Python's headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /speedrun
COPY . .
RUN PIP_NO_CACHE_DIR=1 ./run.sh help

ENV TORCHINDUCTOR_CACHE_DIR=/speedrun/runs/compiled
CMD ["./run.sh"]
