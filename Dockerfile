# vLLM 0.34.0 for sm_121f on linux/arm64, written by `sparkbuild render`. Edit the recipe, not this.
# Downloads and compilers run on the builder's own platform. BUILDARCH picks between stages
# named ...-amd64 and ...-arm64, and BuildKit skips the ones that it does not need.

ARG BASE=debian:trixie-slim
ARG CROSS_BASE=debian:trixie-slim

FROM --platform=linux/arm64 ${BASE} AS base-arm64
FROM --platform=linux/amd64 ${CROSS_BASE} AS base-amd64

FROM base-${BUILDARCH} AS python
RUN --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/install-debs,target=/sparkbuild/inside/install-debs \
    sh /sparkbuild/inside/with-network sh /sparkbuild/inside/install-debs install python3 python3-pip-whl ca-certificates

FROM python AS lock
RUN --mount=source=recipes/stacks/vllm-0.34.lock,target=/sparkbuild/recipes/stacks/vllm-0.34.lock \
    --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/split_lock.py,target=/sparkbuild/inside/split_lock.py \
    cd /sparkbuild && python3 -B -m inside.split_lock recipes/stacks/vllm-0.34.lock /locked

# Without legacy-certs, Debian's pip fails on an HTTPS index that is named by its IP address.
FROM python AS tools
ARG BUILDARCH
ENV PYTHONPATH=/sparkbuild:/opt/tools
RUN --mount=from=lock,source=/locked/tools-${BUILDARCH}.txt,target=/sparkbuild/tools-${BUILDARCH}.txt \
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    sh /sparkbuild/inside/with-network python3 "$(echo /usr/share/python-wheels/pip-*.whl)/pip" \
        install --target /opt/tools --no-cache-dir --no-compile --no-deps --require-hashes \
        --use-deprecated=legacy-certs --root-user-action=ignore \
        --requirement /sparkbuild/tools-${BUILDARCH}.txt

# Debian's packages. Mods written for other images expect Python 3.12's folder, hence the link.

FROM python AS system-on-arm64
RUN --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/install-debs,target=/sparkbuild/inside/install-debs \
    sh /sparkbuild/inside/with-network sh /sparkbuild/inside/install-debs dist-upgrade \
        ca-certificates python3 python-is-python3 g++ python3-dev ibverbs-providers libibverbs1 libnuma1 librdmacm1t64 curl git patch \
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
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/install-debs,target=/sparkbuild/inside/install-debs \
    sh /sparkbuild/inside/with-network sh /sparkbuild/inside/install-debs dist-upgrade \
        ca-certificates python3 python-is-python3 g++ python3-dev ibverbs-providers libibverbs1 libnuma1 librdmacm1t64 curl git patch \
    && ln -s python3.13 /usr/local/lib/python3.12 \
    && install -d -m 1777 /home/sparkbuild /workspace \
    && : revision 0

FROM system-on-${BUILDARCH} AS system

# Wheels, one stage for each layer. The kernel compile is the longest step, so the wheels that it
# needs come first. The other stages take turns, by mounting a constant file of the one before.

FROM tools AS wheels-toolchain-arm64
RUN --mount=from=lock,source=/locked/toolchain-arm64.txt,target=/sparkbuild/toolchain-arm64.txt \
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/inside/install_wheels.py \
    sh /sparkbuild/inside/with-network \
        python3 -B -m inside.install_wheels arm64 /sparkbuild/toolchain-arm64.txt
FROM wheels-toolchain-arm64 AS bytecode-toolchain
RUN --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/inside/compile_bytecode.py \
    cd /sparkbuild && python3 -B -m inside.compile_bytecode

FROM tools AS wheels-torch-arm64
RUN --mount=from=lock,source=/locked/torch-arm64.txt,target=/sparkbuild/torch-arm64.txt \
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/inside/install_wheels.py \
    sh /sparkbuild/inside/with-network \
        python3 -B -m inside.install_wheels arm64 /sparkbuild/torch-arm64.txt
FROM wheels-torch-arm64 AS bytecode-torch
RUN --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/inside/compile_bytecode.py \
    cd /sparkbuild && python3 -B -m inside.compile_bytecode

FROM tools AS wheels-cuda-arm64
RUN --mount=from=wheels-torch-arm64,source=/etc/debian_version,target=/after \
    --mount=from=lock,source=/locked/cuda-arm64.txt,target=/sparkbuild/cuda-arm64.txt \
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/inside/install_wheels.py \
    sh /sparkbuild/inside/with-network \
        python3 -B -m inside.install_wheels arm64 /sparkbuild/cuda-arm64.txt
FROM wheels-cuda-arm64 AS bytecode-cuda
RUN --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/inside/compile_bytecode.py \
    cd /sparkbuild && python3 -B -m inside.compile_bytecode

FROM tools AS wheels-libraries-arm64
RUN --mount=from=wheels-cuda-arm64,source=/etc/debian_version,target=/after \
    --mount=from=lock,source=/locked/libraries-arm64.txt,target=/sparkbuild/libraries-arm64.txt \
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/inside/install_wheels.py \
    sh /sparkbuild/inside/with-network \
        python3 -B -m inside.install_wheels arm64 /sparkbuild/libraries-arm64.txt
FROM wheels-libraries-arm64 AS bytecode-libraries
RUN --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/inside/compile_bytecode.py \
    cd /sparkbuild && python3 -B -m inside.compile_bytecode

FROM tools AS wheels-engines-arm64
RUN --mount=from=wheels-libraries-arm64,source=/etc/debian_version,target=/after \
    --mount=from=lock,source=/locked/engines-arm64.txt,target=/sparkbuild/engines-arm64.txt \
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/inside/install_wheels.py \
    sh /sparkbuild/inside/with-network \
        python3 -B -m inside.install_wheels arm64 /sparkbuild/engines-arm64.txt
FROM wheels-engines-arm64 AS bytecode-engines
RUN --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/compile_bytecode.py,target=/sparkbuild/inside/compile_bytecode.py \
    cd /sparkbuild && python3 -B -m inside.compile_bytecode

# Our kernels, compiled against the patched CUTLASS.

FROM tools AS wheels-toolchain-amd64
RUN --mount=from=lock,source=/locked/toolchain-amd64.txt,target=/sparkbuild/toolchain-amd64.txt \
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/install_wheels.py,target=/sparkbuild/inside/install_wheels.py \
    sh /sparkbuild/inside/with-network \
        python3 -B -m inside.install_wheels amd64 /sparkbuild/toolchain-amd64.txt
FROM wheels-toolchain-${BUILDARCH} AS nvcc

FROM tools AS vllm-source
RUN --mount=from=lock,source=/locked/vllm.json,target=/sparkbuild/vllm.json \
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/fetch.py,target=/sparkbuild/inside/fetch.py \
    sh /sparkbuild/inside/with-network \
        python3 -B -m inside.fetch /sparkbuild/vllm.json /vllm-csrc

FROM tools AS cutlass-source
RUN --mount=from=lock,source=/locked/cutlass.json,target=/sparkbuild/cutlass.json \
    --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/fetch.py,target=/sparkbuild/inside/fetch.py \
    sh /sparkbuild/inside/with-network \
        python3 -B -m inside.fetch /sparkbuild/cutlass.json /cutlass

FROM system-on-arm64 AS compiler-on-arm64
FROM python AS compiler-on-amd64
RUN --mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca,mode=0444 \
    --mount=source=src/sparkbuild/inside/with-network,target=/sparkbuild/inside/with-network \
    --mount=source=src/sparkbuild/inside/install-debs,target=/sparkbuild/inside/install-debs \
    sh /sparkbuild/inside/with-network sh /sparkbuild/inside/install-debs install git g++-aarch64-linux-gnu

FROM compiler-on-${BUILDARCH} AS cutlass-patched
RUN --mount=from=cutlass-source,source=/cutlass,target=/sparkbuild/cutlass cp -R /sparkbuild/cutlass /cutlass
RUN --mount=source=patches/cutlass/sm120-k64.patch,target=/sparkbuild/patches/cutlass/sm120-k64.patch \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp \
    --mount=source=patches/cutlass/sm120-ptr-array-fp8.patch,target=/sparkbuild/patches/cutlass/sm120-ptr-array-fp8.patch \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_mma_ptr_array.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_mma_ptr_array.hpp \
    --mount=source=cutlass-patched/cutlass/gemm/collective/builders/sm120_ptr_array_builder.inl,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/builders/sm120_ptr_array_builder.inl \
    --mount=source=src/sparkbuild/inside/patchfile.py,target=/sparkbuild/inside/patchfile.py \
    --mount=source=src/sparkbuild/inside/patching.py,target=/sparkbuild/inside/patching.py \
    cd /sparkbuild && python3 -B -m inside.patching cutlass /cutlass \
        patches/cutlass/sm120-k64.patch patches/cutlass/sm120-ptr-array-fp8.patch

FROM compiler-on-${BUILDARCH} AS kernels
ENV PYTHONPATH=/sparkbuild VLLM_CUTLASS_SRC_DIR=/cutlass
RUN --mount=from=cutlass-patched,source=/cutlass,target=/cutlass \
    --mount=from=vllm-source,source=/vllm-csrc,target=/vllm-csrc \
    --mount=from=nvcc,source=/usr/local,target=/native \
    --mount=from=wheels-toolchain-arm64,source=/usr/local,target=/target/toolchain \
    --mount=from=wheels-torch-arm64,source=/usr/local,target=/target/torch \
    --mount=source=patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu \
    --mount=source=patches/flashinfer/sm120-k64-tiles/tested_tiles.cu,target=/sparkbuild/patches/flashinfer/sm120-k64-tiles/tested_tiles.cu \
    --mount=source=patches/flashinfer/sm120-k64-tiles/block_scaled_gemm.cuh,target=/sparkbuild/patches/flashinfer/sm120-k64-tiles/block_scaled_gemm.cuh \
    --mount=source=src/sparkbuild/inside/jobs.py,target=/sparkbuild/inside/jobs.py \
    --mount=source=src/sparkbuild/inside/layout.py,target=/sparkbuild/inside/layout.py \
    --mount=source=src/sparkbuild/inside/stamp.h,target=/sparkbuild/inside/stamp.h \
    --mount=source=src/sparkbuild/inside/compile_overlay.py,target=/sparkbuild/inside/compile_overlay.py \
    cd /sparkbuild && python3 -B -m inside.compile_overlay arm64 sm_121f \
        patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu patches/flashinfer/sm120-k64-tiles/tested_tiles.cu patches/flashinfer/sm120-k64-tiles/block_scaled_gemm.cuh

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
    "arch": "sm_121f",
    "strategy": "overlay",
    "revision": 0,
    "patches": [
      "patches/cutlass/sm120-k64.patch",
      "patches/cutlass/sm120-ptr-array-fp8.patch",
      "patches/vllm/sm12x-grouped-fp8.patch",
      "patches/flashinfer/sm120-k64-tiles.patch"
    ],
    "mods": [],
    "moe_configs": []
  }
}
END

FROM python AS records
ARG BASE BASE_ID
RUN --mount=from=system,source=/var/lib/dpkg,target=/system-dpkg \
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
    --mount=source=patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu \
    --mount=source=patches/flashinfer/sm120-k64-tiles.patch,target=/sparkbuild/patches/flashinfer/sm120-k64-tiles.patch \
    --mount=source=patches/flashinfer/sm120-k64-tiles/tested_tiles.cu,target=/sparkbuild/patches/flashinfer/sm120-k64-tiles/tested_tiles.cu \
    --mount=source=patches/flashinfer/sm120-k64-tiles/block_scaled_gemm.cuh,target=/sparkbuild/patches/flashinfer/sm120-k64-tiles/block_scaled_gemm.cuh \
    --mount=source=src/sparkbuild/inside/write_records.py,target=/sparkbuild/inside/write_records.py \
    cd /sparkbuild && python3 -B -m inside.write_records /records \
        recipes/stacks/vllm-0.34.lock /recipe.json patches/cutlass/sm120-k64.patch cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp patches/cutlass/sm120-ptr-array-fp8.patch cutlass-patched/cutlass/gemm/collective/sm120_mma_ptr_array.hpp cutlass-patched/cutlass/gemm/collective/builders/sm120_ptr_array_builder.inl patches/vllm/sm12x-grouped-fp8.patch patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__init__.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__main__.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/block_scaled.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/cases.py patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/fp8.py patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu patches/flashinfer/sm120-k64-tiles.patch patches/flashinfer/sm120-k64-tiles/tested_tiles.cu patches/flashinfer/sm120-k64-tiles/block_scaled_gemm.cuh

# The image.

FROM system AS sparkbuild-packages
COPY --link --from=bytecode-toolchain /usr/local /usr/local
COPY --link --from=bytecode-cuda /usr/local /usr/local
COPY --link --from=bytecode-torch /usr/local /usr/local
COPY --link --from=bytecode-libraries /usr/local /usr/local
COPY --link --from=bytecode-engines /usr/local /usr/local

FROM sparkbuild-packages AS sparkbuild-image
RUN --mount=source=patches/vllm/sm12x-grouped-fp8.patch,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8.patch \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__init__.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__init__.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__main__.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/__main__.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/block_scaled.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/block_scaled.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/cases.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/cases.py \
    --mount=source=patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/fp8.py,target=/sparkbuild/patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test/fp8.py \
    --mount=source=src/sparkbuild/inside/patchfile.py,target=/sparkbuild/inside/patchfile.py \
    --mount=source=src/sparkbuild/inside/patching.py,target=/sparkbuild/inside/patching.py \
    cd /sparkbuild && python3 -B -m inside.patching vllm /usr/local/lib/python3.13/dist-packages \
        patches/vllm/sm12x-grouped-fp8.patch
RUN --mount=source=patches/flashinfer/sm120-k64-tiles.patch,target=/sparkbuild/patches/flashinfer/sm120-k64-tiles.patch \
    --mount=source=src/sparkbuild/inside/patchfile.py,target=/sparkbuild/inside/patchfile.py \
    --mount=source=src/sparkbuild/inside/patching.py,target=/sparkbuild/inside/patching.py \
    cd /sparkbuild && python3 -B -m inside.patching flashinfer /usr/local/lib/python3.13/dist-packages \
        patches/flashinfer/sm120-k64-tiles.patch
RUN --mount=source=patches/cutlass/sm120-k64.patch,target=/sparkbuild/patches/cutlass/sm120-k64.patch \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp \
    --mount=source=cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp,target=/sparkbuild/cutlass-patched/cutlass/gemm/collective/sm120_scale_blocks.hpp \
    --mount=source=src/sparkbuild/inside/patchfile.py,target=/sparkbuild/inside/patchfile.py \
    --mount=source=src/sparkbuild/inside/patching.py,target=/sparkbuild/inside/patching.py \
    cd /sparkbuild && python3 -B -m inside.patching flashinfer-cutlass /usr/local/lib/python3.13/dist-packages/flashinfer/data/cutlass \
        patches/cutlass/sm120-k64.patch
COPY --link --from=kernels /_sparkbuild_C.so /usr/local/lib/python3.13/dist-packages/vllm/_sparkbuild_C.so
COPY --link --from=records /records /opt/sparkbuild
# USER and HOME stand in for a passwd entry, so that any uid works. MAX_JOBS keeps compilers
# that start beside the loaded weights from taking the machine's last memory.
ENV CUDA_HOME=/usr/local/cuda PATH=/usr/local/cuda/bin:${PATH} LD_LIBRARY_PATH=/usr/local/cuda/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility MAX_JOBS=2 \
    PIP_BREAK_SYSTEM_PACKAGES=1 UV_BREAK_SYSTEM_PACKAGES=1 UV_SYSTEM_PYTHON=1 \
    LANG=C.UTF-8 USER=sparkbuild HOME=/home/sparkbuild WORKSPACE_DIR=/workspace
WORKDIR /workspace
LABEL org.opencontainers.image.title="vLLM for sm_121f" \
      org.opencontainers.image.version="0.34.0" \
      org.opencontainers.image.description="vLLM 0.34.0, FlashInfer 0.7.3, CUTLASS 4.9.0, CUDA 13.0; built by sparkbuild"
