# torch's wheels carry the CUDA libraries, so the host needs only the NVIDIA driver and toolkit.
FROM python:3.12-slim

# torch.compile builds its kernels with the system's compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# In a layer of their own, so that a change to the source does not download them again.
RUN pip install --no-cache-dir torch==2.14.1 torchvision==0.29.1

COPY pyproject.toml README.md LICENSE /src/
COPY crl_lightning /src/crl_lightning
RUN pip install --no-cache-dir /src

RUN useradd --create-home --uid 1000 crl && install -d -o crl /workspace
USER crl
WORKDIR /workspace
# USER and HOME let `docker run --user` name an id that the image does not know.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility USER=crl HOME=/tmp
ENTRYPOINT ["crl"]
