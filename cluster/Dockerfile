# One image for the head and all workers. From the root of a clone:
#   docker build -f cluster/Dockerfile -t YOUR_REGISTRY/rayft:0.1.0 .
# DeepSpeed looks for a CUDA toolkit as it loads, hence Ray's image for GPUs.
FROM rayproject/ray:2.61.0-py311-gpu

COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE /home/ray/source/
COPY --chown=ray rayft /home/ray/source/rayft
COPY --chown=ray jobs /home/ray/jobs
RUN pip install --no-cache-dir --constraint /home/ray/source/constraints.txt '/home/ray/source[qlora,tensorboard,wandb,mlflow]'
WORKDIR /home/ray
