# vLLM 0.34.0 for sm_121f on linux/arm64, written by `sparkbuild render`. Edit the recipe, not this.
# Downloads and compilers run on the builder's own platform. BUILDARCH picks between stages
# named ...-amd64 and ...-arm64, and BuildKit skips the ones that it does not need.
ARG BASE=debian:trixie-slim
ARG CROSS_BASE=debian:trixie-slim

FROM --platform=linux/arm64 ${BASE} AS base-arm64

FROM --platform=linux/amd64 ${CROSS_BASE} AS base-amd64

FROM base-${BUILDARCH} AS python
RUN --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/install-debs,target=/sparkbuild/inside/install-debs \
    sh /sparkbuild/inside/with-network sh /sparkbuild/inside/install-debs install python3 python3-pip-whl ca-certificates binutils

FROM python AS lock
RUN --mount=source=recipes/stacks/vllm-0.34.lock,target=/sparkbuild/recipes/stacks/vllm-0.34.lock \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/formats/lock_parts.py,target=/sparkbuild/sparkbuild/formats/lock_parts.py \
    --mount=source=src/sparkbuild/inside/split_lock.py,target=/sparkbuild/sparkbuild/inside/split_lock.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.split_lock recipes/stacks/vllm-0.34.lock /locked

FROM python AS tools
ARG BUILDARCH
ENV PYTHONPATH=/sparkbuild:/opt/tools
RUN --mount=from=lock,source=/locked/tools-${BUILDARCH}.txt,target=/sparkbuild/tools-${BUILDARCH}.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/inside/install_tools.py,target=/sparkbuild/sparkbuild/inside/install_tools.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_tools /sparkbuild/tools-${BUILDARCH}.txt /opt/tools

# Debian's packages.
FROM python AS system-on-arm64
RUN --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/install-debs,target=/sparkbuild/inside/install-debs \
    sh /sparkbuild/inside/with-network sh /sparkbuild/inside/install-debs dist-upgrade \
        ca-certificates python3 python-is-python3 g++ python3-dev ibverbs-providers libibverbs1 libnuma1 librdmacm1t64 curl git patch wget \
    && ln -s python3.13 /usr/local/lib/python3.12 \
    && install -d -m 1777 /home/sparkbuild /workspace \
    && : revision 0

FROM python AS native-apt
RUN mkdir -p /sparkbuild/native && cd /usr/bin && cp -R /usr/lib/apt/methods \
        apt-get dpkg-deb dpkg-split openssl basename cat cut find grep ln readlink rm sed sort tar tr wc \
        /sparkbuild/native

FROM base-arm64 AS system-on-amd64
RUN --mount=from=native-apt,source=/sparkbuild/native,target=/native \
    --mount=from=native-apt,source=/usr/lib64,target=/lib64 \
    --mount=from=native-apt,source=/usr/lib/x86_64-linux-gnu,target=/usr/lib/x86_64-linux-gnu \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/install-debs,target=/sparkbuild/inside/install-debs \
    sh /sparkbuild/inside/with-network sh /sparkbuild/inside/install-debs dist-upgrade \
        ca-certificates python3 python-is-python3 g++ python3-dev ibverbs-providers libibverbs1 libnuma1 librdmacm1t64 curl git patch wget \
    && ln -s python3.13 /usr/local/lib/python3.12 \
    && install -d -m 1777 /home/sparkbuild /workspace \
    && : revision 0

FROM system-on-${BUILDARCH} AS system

# Wheels, one stage for each layer. The kernel compile is the longest step, so the wheels that it
# needs come first. The other stages take turns, by mounting a constant file of the one before.
FROM tools AS wheels-toolchain-arm64
RUN --mount=from=lock,source=/locked/toolchain-arm64.txt,target=/sparkbuild/toolchain-arm64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels arm64 /sparkbuild/toolchain-arm64.txt

FROM wheels-toolchain-arm64 AS bytecode-toolchain
RUN --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/sparkbuild/inside/compile_bytecode.py \
    --mount=source=src/sparkbuild/inside/top_levels.py,target=/sparkbuild/sparkbuild/inside/top_levels.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_bytecode

FROM tools AS wheels-cublas-arm64
RUN --mount=from=lock,source=/locked/cublas-arm64.txt,target=/sparkbuild/cublas-arm64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels arm64 /sparkbuild/cublas-arm64.txt

FROM wheels-cublas-arm64 AS bytecode-cublas
RUN --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/sparkbuild/inside/compile_bytecode.py \
    --mount=source=src/sparkbuild/inside/top_levels.py,target=/sparkbuild/sparkbuild/inside/top_levels.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_bytecode

FROM tools AS wheels-torch-arm64
RUN --mount=from=lock,source=/locked/torch-arm64.txt,target=/sparkbuild/torch-arm64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels arm64 /sparkbuild/torch-arm64.txt

FROM wheels-torch-arm64 AS bytecode-torch
RUN --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/sparkbuild/inside/compile_bytecode.py \
    --mount=source=src/sparkbuild/inside/top_levels.py,target=/sparkbuild/sparkbuild/inside/top_levels.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_bytecode

FROM tools AS wheels-math-arm64
RUN --mount=from=wheels-torch-arm64,source=/etc/debian_version,target=/after \
    --mount=from=lock,source=/locked/math-arm64.txt,target=/sparkbuild/math-arm64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels arm64 /sparkbuild/math-arm64.txt

FROM wheels-math-arm64 AS bytecode-math
RUN --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/sparkbuild/inside/compile_bytecode.py \
    --mount=source=src/sparkbuild/inside/top_levels.py,target=/sparkbuild/sparkbuild/inside/top_levels.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_bytecode

FROM tools AS wheels-cudnn-arm64
RUN --mount=from=wheels-math-arm64,source=/etc/debian_version,target=/after \
    --mount=from=lock,source=/locked/cudnn-arm64.txt,target=/sparkbuild/cudnn-arm64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels arm64 /sparkbuild/cudnn-arm64.txt

FROM wheels-cudnn-arm64 AS bytecode-cudnn
RUN --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/sparkbuild/inside/compile_bytecode.py \
    --mount=source=src/sparkbuild/inside/top_levels.py,target=/sparkbuild/sparkbuild/inside/top_levels.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_bytecode

FROM tools AS wheels-cuda-arm64
RUN --mount=from=wheels-cudnn-arm64,source=/etc/debian_version,target=/after \
    --mount=from=lock,source=/locked/cuda-arm64.txt,target=/sparkbuild/cuda-arm64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels arm64 /sparkbuild/cuda-arm64.txt

FROM wheels-cuda-arm64 AS bytecode-cuda
RUN --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/sparkbuild/inside/compile_bytecode.py \
    --mount=source=src/sparkbuild/inside/top_levels.py,target=/sparkbuild/sparkbuild/inside/top_levels.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_bytecode

FROM tools AS wheels-triton-arm64
RUN --mount=from=wheels-cuda-arm64,source=/etc/debian_version,target=/after \
    --mount=from=lock,source=/locked/triton-arm64.txt,target=/sparkbuild/triton-arm64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels arm64 /sparkbuild/triton-arm64.txt

FROM wheels-triton-arm64 AS bytecode-triton
RUN --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/install-debs,target=/sparkbuild/inside/install-debs \
    command -v aarch64-linux-gnu-strip || \
        sh /sparkbuild/inside/with-network sh /sparkbuild/inside/install-debs install binutils-aarch64-linux-gnu \
    && aarch64-linux-gnu-strip --strip-debug /usr/local/lib/python3.13/dist-packages/triton/_C/libtriton.so
RUN --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/sparkbuild/inside/compile_bytecode.py \
    --mount=source=src/sparkbuild/inside/top_levels.py,target=/sparkbuild/sparkbuild/inside/top_levels.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_bytecode

FROM tools AS wheels-libraries-arm64
RUN --mount=from=wheels-triton-arm64,source=/etc/debian_version,target=/after \
    --mount=from=lock,source=/locked/libraries-arm64.txt,target=/sparkbuild/libraries-arm64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels arm64 /sparkbuild/libraries-arm64.txt

FROM wheels-libraries-arm64 AS bytecode-libraries
RUN --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/sparkbuild/inside/compile_bytecode.py \
    --mount=source=src/sparkbuild/inside/top_levels.py,target=/sparkbuild/sparkbuild/inside/top_levels.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_bytecode

FROM tools AS wheels-engines-arm64
RUN --mount=from=wheels-libraries-arm64,source=/etc/debian_version,target=/after \
    --mount=from=lock,source=/locked/engines-arm64.txt,target=/sparkbuild/engines-arm64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels arm64 /sparkbuild/engines-arm64.txt

FROM wheels-engines-arm64 AS bytecode-engines
RUN --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/sparkbuild/inside/compile_bytecode.py \
    --mount=source=src/sparkbuild/inside/top_levels.py,target=/sparkbuild/sparkbuild/inside/top_levels.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_bytecode

# The compilers, for the builder's own platform.
FROM tools AS wheels-toolchain-amd64
RUN --mount=from=lock,source=/locked/toolchain-amd64.txt,target=/sparkbuild/toolchain-amd64.txt \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/sparkbuild/inside/install_wheels.py \
    --mount=source=src/sparkbuild/inside/locked_files.py,target=/sparkbuild/sparkbuild/inside/locked_files.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.install_wheels amd64 /sparkbuild/toolchain-amd64.txt

FROM wheels-toolchain-${BUILDARCH} AS nvcc

FROM system-on-arm64 AS compiler-on-arm64

FROM python AS compiler-on-amd64
RUN --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/install-debs,target=/sparkbuild/inside/install-debs \
    sh /sparkbuild/inside/with-network sh /sparkbuild/inside/install-debs install git g++-aarch64-linux-gnu

# Our kernels, compiled against the patched CUTLASS.
FROM tools AS vllm-source
RUN --mount=from=lock,source=/locked/vllm.json,target=/sparkbuild/vllm.json \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/index_client.py,target=/sparkbuild/sparkbuild/index_client.py \
    --mount=source=src/sparkbuild/inside/fetch.py,target=/sparkbuild/sparkbuild/inside/fetch.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.fetch /sparkbuild/vllm.json /vllm-csrc

FROM tools AS cutlass-source
RUN --mount=from=lock,source=/locked/cutlass.json,target=/sparkbuild/cutlass.json \
    --mount=source=src/sparkbuild/formats/indexes.py,target=/sparkbuild/sparkbuild/formats/indexes.py \
    --mount=source=src/sparkbuild/index_client.py,target=/sparkbuild/sparkbuild/index_client.py \
    --mount=source=src/sparkbuild/inside/fetch.py,target=/sparkbuild/sparkbuild/inside/fetch.py \
    --mount=type=secret,id=settings \
    --mount=type=secret,id=netrc \
    --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network \
        python3 -B -m sparkbuild.inside.fetch /sparkbuild/cutlass.json /cutlass

FROM compiler-on-${BUILDARCH} AS cutlass-patched
RUN --mount=from=cutlass-source,source=/cutlass,target=/sparkbuild/cutlass \
    cp -R /sparkbuild/cutlass /cutlass
RUN --mount=source=patches/cutlass/sm120-k64.patch,target=/sparkbuild/patches/cutlass/sm120-k64.patch \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp \
    --mount=source=patches/cutlass/sm120-ptr-array-fp8.patch,target=/sparkbuild/patches/cutlass/sm120-ptr-array-fp8.patch \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_mma_ptr_array.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_mma_ptr_array.hpp \
    --mount=source=cutlass-patched/cutlass/gemm/collective/builders/sm120_ptr_array_builder.inl,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/builders/sm120_ptr_array_builder.inl \
    --mount=source=src/sparkbuild/formats/patchfile.py,target=/sparkbuild/sparkbuild/formats/patchfile.py \
    --mount=source=src/sparkbuild/formats/patching.py,target=/sparkbuild/sparkbuild/formats/patching.py \
    --mount=source=src/sparkbuild/inside/apply_patches.py,target=/sparkbuild/sparkbuild/inside/apply_patches.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.apply_patches cutlass /cutlass \
        patches/cutlass/sm120-k64.patch \
        patches/cutlass/sm120-ptr-array-fp8.patch

FROM compiler-on-${BUILDARCH} AS kernels
ENV PYTHONPATH=/sparkbuild VLLM_CUTLASS_SRC_DIR=/cutlass
ARG MEMORY_LIMIT
RUN --mount=type=cache,id=sparkbuild-ledger,target=/run/sparkbuild-ledger \
    --mount=from=cutlass-patched,source=/cutlass,target=/cutlass \
    --mount=from=vllm-source,source=/vllm-csrc,target=/vllm-csrc \
    --mount=from=nvcc,source=/usr/local,target=/native \
    --mount=from=wheels-toolchain-arm64,source=/usr/local,target=/target/toolchain \
    --mount=from=wheels-cublas-arm64,source=/usr/local,target=/target/cublas \
    --mount=from=wheels-torch-arm64,source=/usr/local,target=/target/torch \
    --mount=source=patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu \
    --mount=source=src/sparkbuild/formats/layout.py,target=/sparkbuild/sparkbuild/formats/layout.py \
    --mount=source=src/sparkbuild/formats/memory_sizes.py,target=/sparkbuild/sparkbuild/formats/memory_sizes.py \
    --mount=source=src/sparkbuild/inside/compile_overlay.py,target=/sparkbuild/sparkbuild/inside/compile_overlay.py \
    --mount=source=src/sparkbuild/inside/jobs.py,target=/sparkbuild/sparkbuild/inside/jobs.py \
    --mount=source=src/sparkbuild/inside/ledger.py,target=/sparkbuild/sparkbuild/inside/ledger.py \
    --mount=source=src/sparkbuild/inside/memory.py,target=/sparkbuild/sparkbuild/inside/memory.py \
    --mount=source=src/sparkbuild/inside/peaks.py,target=/sparkbuild/sparkbuild/inside/peaks.py \
    --mount=source=src/sparkbuild/inside/stamp.h,target=/sparkbuild/sparkbuild/inside/stamp.h \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.compile_overlay arm64 sm_121f \
        patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu

# The image. Each of its stages is a point from which a published image's layers can be reused.
FROM system AS sparkbuild-system
ENV CUDA_HOME=/usr/local/cuda PATH=/usr/local/cuda/bin:${PATH} LD_LIBRARY_PATH=/usr/local/cuda/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility MAX_JOBS=2 \
    PIP_BREAK_SYSTEM_PACKAGES=1 UV_BREAK_SYSTEM_PACKAGES=1 UV_SYSTEM_PYTHON=1 \
    LANG=C.UTF-8 USER=sparkbuild HOME=/home/sparkbuild WORKSPACE_DIR=/workspace

FROM sparkbuild-system AS sparkbuild-packages-toolchain
COPY --link --from=bytecode-toolchain /usr/local /usr/local

FROM sparkbuild-packages-toolchain AS sparkbuild-packages-math
COPY --link --from=bytecode-math /usr/local /usr/local

FROM sparkbuild-packages-math AS sparkbuild-packages-cublas
COPY --link --from=bytecode-cublas /usr/local /usr/local

FROM sparkbuild-packages-cublas AS sparkbuild-packages-cudnn
COPY --link --from=bytecode-cudnn /usr/local /usr/local

FROM sparkbuild-packages-cudnn AS sparkbuild-packages-cuda
COPY --link --from=bytecode-cuda /usr/local /usr/local

FROM sparkbuild-packages-cuda AS sparkbuild-packages-torch
COPY --link --from=bytecode-torch /usr/local /usr/local

FROM sparkbuild-packages-torch AS sparkbuild-packages-triton
COPY --link --from=bytecode-triton /usr/local /usr/local

FROM sparkbuild-packages-triton AS sparkbuild-packages-libraries
COPY --link --from=bytecode-libraries /usr/local /usr/local

FROM sparkbuild-packages-libraries AS sparkbuild-packages
COPY --link --from=bytecode-engines /usr/local /usr/local

# BuildKit would put off stacking the wheels until the kernels are compiled, unless asked for a file.
FROM scratch AS sparkbuild-overlay
COPY --from=sparkbuild-packages /etc/debian_version /
COPY --from=kernels /_sparkbuild_C.so /

FROM sparkbuild-packages AS sparkbuild-patched
RUN --mount=source=patches/vllm/sm12x-grouped-fp8.patch,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8.patch \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__init__.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__init__.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__main__.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__main__.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/block_scaled.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/block_scaled.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/cases.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/cases.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/fp8.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/fp8.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_layer.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_layer.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_tactics.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_tactics.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/results.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/results.py \
    --mount=source=src/sparkbuild/formats/patchfile.py,target=/sparkbuild/sparkbuild/formats/patchfile.py \
    --mount=source=src/sparkbuild/formats/patching.py,target=/sparkbuild/sparkbuild/formats/patching.py \
    --mount=source=src/sparkbuild/inside/apply_patches.py,target=/sparkbuild/sparkbuild/inside/apply_patches.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.apply_patches vllm /usr/local/lib/python3.13/dist-packages \
        patches/vllm/sm12x-grouped-fp8.patch
RUN --mount=source=patches/flashinfer/sm120-k64-tiles.patch,target=/sparkbuild/patches/flashinfer/sm120-k64-tiles.patch \
    --mount=source=patches/flashinfer/moe-parts.patch,target=/sparkbuild/patches/flashinfer/moe-parts.patch \
    --mount=source=patches/flashinfer/moe-parts/sparkbuild_moe.py,target=/sparkbuild/patches/flashinfer/moe-parts/sparkbuild_moe.py \
    --mount=source=patches/flashinfer/moe-parts/sparkbuild_moe_gemms.cu,target=/sparkbuild/patches/flashinfer/moe-parts/sparkbuild_moe_gemms.cu \
    --mount=source=patches/flashinfer/moe-parts/sparkbuild_moe_layer.cu,target=/sparkbuild/patches/flashinfer/moe-parts/sparkbuild_moe_layer.cu \
    --mount=source=src/sparkbuild/formats/patchfile.py,target=/sparkbuild/sparkbuild/formats/patchfile.py \
    --mount=source=src/sparkbuild/formats/patching.py,target=/sparkbuild/sparkbuild/formats/patching.py \
    --mount=source=src/sparkbuild/inside/apply_patches.py,target=/sparkbuild/sparkbuild/inside/apply_patches.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.apply_patches flashinfer /usr/local/lib/python3.13/dist-packages \
        patches/flashinfer/sm120-k64-tiles.patch \
        patches/flashinfer/moe-parts.patch
RUN --mount=source=patches/cutlass/sm120-k64.patch,target=/sparkbuild/patches/cutlass/sm120-k64.patch \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp \
    --mount=source=src/sparkbuild/formats/patchfile.py,target=/sparkbuild/sparkbuild/formats/patchfile.py \
    --mount=source=src/sparkbuild/formats/patching.py,target=/sparkbuild/sparkbuild/formats/patching.py \
    --mount=source=src/sparkbuild/inside/apply_patches.py,target=/sparkbuild/sparkbuild/inside/apply_patches.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.apply_patches flashinfer-cutlass /usr/local/lib/python3.13/dist-packages/flashinfer/data/cutlass \
        patches/cutlass/sm120-k64.patch
COPY --link --from=sparkbuild-overlay /_sparkbuild_C.so /usr/local/lib/python3.13/dist-packages/vllm/_sparkbuild_C.so

# What the image says about itself.
FROM scratch AS sparkbuild-recipe
COPY <<"END" /sparkbuild-recipe.json
{
  "build": {
    "vllm": "0.34.0",
    "flashinfer": "0.7.3",
    "cutlass": "4.9.0",
    "cuda": "13.0",
    "base": "debian:trixie-slim",
    "packages": {},
    "pull_requests": {},
    "arch": "sm_121f",
    "strategy": "overlay",
    "revision": 0,
    "patches": [
      "patches/cutlass/sm120-k64.patch",
      "patches/cutlass/sm120-ptr-array-fp8.patch",
      "patches/vllm/sm12x-grouped-fp8.patch",
      "patches/flashinfer/sm120-k64-tiles.patch",
      "patches/flashinfer/moe-parts.patch"
    ],
    "mods": [],
    "moe_configs": [],
    "modules": []
  },
  "sources": {}
}
END

FROM python AS records
ARG BASE BASE_ID
RUN --mount=from=sparkbuild-patched,source=/var/lib/dpkg,target=/system-dpkg \
    --mount=from=sparkbuild-recipe,source=/sparkbuild-recipe.json,target=/recipe.json \
    --mount=source=recipes/stacks/vllm-0.34.lock,target=/sparkbuild/recipes/stacks/vllm-0.34.lock \
    --mount=source=patches/cutlass/sm120-k64.patch,target=/sparkbuild/patches/cutlass/sm120-k64.patch \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp \
    --mount=source=patches/cutlass/sm120-ptr-array-fp8.patch,target=/sparkbuild/patches/cutlass/sm120-ptr-array-fp8.patch \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_mma_ptr_array.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_mma_ptr_array.hpp \
    --mount=source=cutlass-patched/cutlass/gemm/collective/builders/sm120_ptr_array_builder.inl,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/builders/sm120_ptr_array_builder.inl \
    --mount=source=patches/vllm/sm12x-grouped-fp8.patch,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8.patch \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__init__.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__init__.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__main__.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__main__.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/block_scaled.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/block_scaled.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/cases.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/cases.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/fp8.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/fp8.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_layer.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_layer.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_tactics.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_tactics.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/results.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/results.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu \
    --mount=source=patches/flashinfer/sm120-k64-tiles.patch,target=/sparkbuild/patches/flashinfer/sm120-k64-tiles.patch \
    --mount=source=patches/flashinfer/moe-parts.patch,target=/sparkbuild/patches/flashinfer/moe-parts.patch \
    --mount=source=patches/flashinfer/moe-parts/sparkbuild_moe.py,target=/sparkbuild/patches/flashinfer/moe-parts/sparkbuild_moe.py \
    --mount=source=patches/flashinfer/moe-parts/sparkbuild_moe_gemms.cu,target=/sparkbuild/patches/flashinfer/moe-parts/sparkbuild_moe_gemms.cu \
    --mount=source=patches/flashinfer/moe-parts/sparkbuild_moe_layer.cu,target=/sparkbuild/patches/flashinfer/moe-parts/sparkbuild_moe_layer.cu \
    --mount=source=src/sparkbuild/inside/write_records.py,target=/sparkbuild/sparkbuild/inside/write_records.py \
    cd /sparkbuild && python3 -B -m sparkbuild.inside.write_records /records \
        recipes/stacks/vllm-0.34.lock /recipe.json patches/cutlass/sm120-k64.patch cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp patches/cutlass/sm120-ptr-array-fp8.patch cutlass-patched/cutlass/gemm/collective/sm120_mma_ptr_array.hpp cutlass-patched/cutlass/gemm/collective/builders/sm120_ptr_array_builder.inl patches/vllm/sm12x-grouped-fp8.patch patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__init__.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__main__.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/block_scaled.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/cases.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/fp8.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_layer.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_tactics.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/results.py patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu patches/flashinfer/sm120-k64-tiles.patch patches/flashinfer/moe-parts.patch patches/flashinfer/moe-parts/sparkbuild_moe.py patches/flashinfer/moe-parts/sparkbuild_moe_gemms.cu patches/flashinfer/moe-parts/sparkbuild_moe_layer.cu

FROM sparkbuild-patched AS sparkbuild-image
COPY --link --from=records /records /opt/sparkbuild
WORKDIR /workspace

FROM sparkbuild-image AS labelled
LABEL org.opencontainers.image.title="vLLM for sm_121f" \
    org.opencontainers.image.version="0.34.0" \
    org.opencontainers.image.description="vLLM 0.34.0, FlashInfer 0.7.3, CUTLASS 4.9.0, CUDA 13.0; built by sparkbuild" \
    sparkbuild.contents='{"architecture":"arm64","strategy":"overlay","patches":["cutlass/sm120-k64","cutlass/sm120-ptr-array-fp8","vllm/sm12x-grouped-fp8","flashinfer/sm120-k64-tiles","flashinfer/moe-parts"],"kernels":true,"tuned":false,"forks":[],"records":{"lock.json":"ac142c4186aaf430ad056dee050ae698797c61ad74c280acb24e83b22357c245","recipe.json":"e2ba8b353a522a2d1aeabb15281d72e8492be83bd9c0e45b079dbcd99765556b","patches/cutlass/sm120-k64.patch":"b4b9838abaea014dc8d3e3d8fe117e3bc027b297efb69441ffb0f413c1ca8c31","cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp":"60f9f95ffd15f1b6eb0cd72878cd015c397c0867850fa91ec05b5f80b3921e38","cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp":"6b9371fb217350dc0186df57e2e322c68718890c1b9fbcc73443e3a7c33c7933","patches/cutlass/sm120-ptr-array-fp8.patch":"9cbbec0206d24828b58fdd9c6cd90d9b1d949d46c4dfda7af5a9b7853c669f91","cutlass-patched/cutlass/gemm/collective/sm120_mma_ptr_array.hpp":"35dd013b6334b99ca79de24bb937a7de4ba2bf778749d52fc87ebb28d58113ca","cutlass-patched/cutlass/gemm/collective/builders/sm120_ptr_array_builder.inl":"82743ea4d2c4e303ca64e574583333db2a5d486118c4b5191c91460a28671652","patches/vllm/sm12x-grouped-fp8.patch":"db1e29ed4a1d666f0081fcfddcfe0254bdd49d2aa08301c17cdfed7a7b8bbf60","patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py":"7471fc69b13edc742c9b0ba8b6a059c4cfa3361d94266fba4cf4b5edc8805919","patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__init__.py":"26d50387c87f904855cfcc41580ecef8e44503408397a43c8ae660be318f12ef","patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__main__.py":"c122ad853af46b3767e92b231b3714d9c812e8e806948500d24a2b4db363f543","patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/block_scaled.py":"10a906872cec496c79c82e7c58e5f68c9f5c9547273c7e5eb1d500fc4963aaa5","patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/cases.py":"4367dee0f8265517c540645aa96b96236cc922dc97c72097adfe458fb44e12a3","patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/fp8.py":"708873ebdf90f7b2a35f141288f5078b8306a46bc8e35bb8c819f72fc5fc97f4","patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_layer.py":"5aebe841691e68bd1ea5f9e4c6d25de470514a5528d2f6256dba78a74e2915a7","patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/moe_tactics.py":"f3663ae1541832493f4141eb5f11f5892522fb29af84caf3ceeb0763509c98f4","patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/results.py":"dcdaa792954b0fbc2e3a4dcba131227971e115402c5f65e6e351cc371a807d77","patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu":"34f86dee843907195f4c091c63772249e1b4b59e9707f453b6a4a0783c25bc03","patches/flashinfer/sm120-k64-tiles.patch":"2177fbea7fe419555a8e239f6ddf045f38b60f9ec9b87b4bdcf75ffe8f2c1e8d","patches/flashinfer/moe-parts.patch":"63a18c38feeb33c6474fb77b05eb84b250274b28471b190c36998a1a472807bc","patches/flashinfer/moe-parts/sparkbuild_moe.py":"d620cd690b53fee6475ccd1280412a2cc2a845bdf96ea4f5ed4ddc189688091b","patches/flashinfer/moe-parts/sparkbuild_moe_gemms.cu":"d1a08d7226bed1410e63b981c473c4b74ebcbc11586dc73c08df8d5dfc1d07fd","patches/flashinfer/moe-parts/sparkbuild_moe_layer.cu":"e04c5e45834dd7203d97b43a624d5183e360695140ca2c0fdf6871fef765fc9c"}}'
