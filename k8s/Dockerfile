# One image for every Ray pod, with or without a GPU. From the repository's root:
#   docker build -f k8s/Dockerfile -t outrider:0.1.0 .
FROM python:3.11-slim-bookworm

# Triton compiles its kernel launchers at run time. CUDA's libraries come with torch, and HAProxy with ray[serve].
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# Keep this equal to rayVersion in base/rayservice.yaml.
ARG RAY_VERSION=2.61.0
# Such as [flash].
ARG EXTRAS=""
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir "/source${EXTRAS}" "ray[serve]==${RAY_VERSION}"

RUN useradd --create-home --uid 1000 outrider
USER 1000
WORKDIR /home/outrider

# KubeRay replaces this with `ray start`.
CMD ["outrider", "serve", "--host", "0.0.0.0"]
