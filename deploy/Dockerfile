# From the repository's root: docker build -f deploy/Dockerfile -t latentserve:0.2.0 .
# torch's wheels bring CUDA and NCCL, so the host needs only the driver and the NVIDIA Container Toolkit.
FROM python:3.11-slim

# Triton compiles C as it starts. NCCL needs the verbs libraries for InfiniBand.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/src,rw pip install --no-cache-dir /src

# Mount /cache to keep the weights and the compiled kernels.
RUN useradd --create-home --uid 1000 serve && install -d -o serve /cache
USER 1000
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility

EXPOSE 8000
ENTRYPOINT ["latentserve", "serve", "--host", "0.0.0.0", "--port", "8000"]
CMD ["demo"]
