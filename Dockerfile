# torch's wheels carry the CUDA libraries, so the host needs only the NVIDIA driver and toolkit.
FROM python:3.14-slim

# torch.compile builds its kernels with the system's compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# In a layer of their own, so that a change to the source does not download them again.
# TORCH_INDEX names a package index with another build of torch, as a V100 needs.
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.16.0 torchvision==0.29.2

COPY pyproject.toml README.md LICENSE /src/
COPY crl_lightning /src/crl_lightning
RUN pip install --no-cache-dir "/src[all]"

RUN useradd --create-home --uid 1000 crl && install -d -o crl /workspace
USER crl
WORKDIR /workspace
# USER and HOME let `docker run --user` name an id that the image does not know.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility USER=crl HOME=/tmp
ENTRYPOINT ["crl"]
