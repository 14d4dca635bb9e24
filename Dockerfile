# docker build -t riffle .                     the CPU, and AMD and Intel GPUs through Vulkan
# docker build -t riffle:cuda --target cuda .  NVIDIA GPUs
#
# docs/install.md says how to run them. Each image installs the .deb that its build stage made.
ARG BASE=docker.io/library/debian:13-slim
ARG CUDA_BUILD_BASE=docker.io/nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG CUDA_BASE=docker.io/nvidia/cuda:13.0.1-base-ubuntu24.04

FROM ${CUDA_BUILD_BASE} AS cuda-build
ARG CMAKE_FLAGS
WORKDIR /src
COPY . .
RUN tools/install-packages make && make package && grep -q RF_HAVE_CUDA build/compile_commands.json

FROM ${CUDA_BASE} AS cuda
ARG CUDA_PACKAGES=libcublas-13-0
RUN --mount=type=bind,from=cuda-build,source=/src,target=/src /src/packaging/container/prepare ${CUDA_PACKAGES}
USER 1000:1000
ENV HOME=/data
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=30m CMD ["riffle-container", "health"]
ENTRYPOINT ["tini", "--", "riffle-container"]

FROM ${BASE} AS build
ARG CMAKE_FLAGS
WORKDIR /src
COPY . .
RUN tools/install-packages make && make package

FROM ${BASE} AS cpu
ARG VULKAN_PACKAGES="libvulkan1 mesa-vulkan-drivers"
RUN --mount=type=bind,from=build,source=/src,target=/src /src/packaging/container/prepare ${VULKAN_PACKAGES}
USER 1000:1000
ENV HOME=/data
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=30m CMD ["riffle-container", "health"]
ENTRYPOINT ["tini", "--", "riffle-container"]
