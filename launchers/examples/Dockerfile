# trainbench for NVIDIA GPUs. In the root of the checkout, run:
#   docker build --file launchers/examples/Dockerfile --tag trainbench .

# DeepSpeed compiles operators on first use, so the base needs the CUDA version of torch's wheel.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}

# NCCL falls back to TCP without the verbs library and its providers. KubeRay's probes use wget.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ ibverbs-providers libaio-dev libibverbs1 librdmacm1 numactl \
        python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/trainbench
ENV PATH=/opt/trainbench/bin:${PATH}

COPY LICENSE README.md constraints.txt pyproject.toml /src/
COPY conf /src/conf
COPY launchers /src/launchers
COPY rcp /src/rcp
COPY slurm /src/slurm
COPY trainbench /src/trainbench
ARG EXTRAS=ray,infer
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[${EXTRAS}]"
