# NOT BUILT: this file has not been through a Docker engine yet.
#
#   docker build -t auricle .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -e AURICLE_API_KEY -v models:/home/auricle/.cache auricle
#
# For a small image without CUDA, build with --build-arg TORCH_INDEX set to PyTorch's index of CPU wheels.
FROM python:3.12-slim

# Triton compiles its kernels' launchers at run time. KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
ARG TORCH_INDEX=
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

COPY . /opt/auricle
RUN pip install "/opt/auricle[ray]"

RUN useradd --create-home --uid 1000 auricle
USER 1000
ENV HOME=/home/auricle
WORKDIR /home/auricle
# A new volume takes the owner of its folder. Without the file, the dashboard of a `ray start` asks the
# clouds' metadata addresses where it is running.
RUN mkdir .cache && echo '{}' > ray_bootstrap_config.yaml

EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=15s --timeout=5s --start-period=15m \
    CMD ["wget", "--quiet", "--no-proxy", "--output-document=-", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["auricle", "serve", "--host", "0.0.0.0"]
