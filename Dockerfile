# PyPI's PyTorch brings its own CUDA libraries, so this image runs on a CPU, or on a GPU with `--gpus all`.
FROM python:3.14-slim-trixie

# Triton builds its kernels' launchers with a C compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/neuromtl/
COPY conf /opt/neuromtl/conf
COPY src /opt/neuromtl/src
RUN pip install --no-cache-dir --constraint /opt/neuromtl/constraints.txt /opt/neuromtl \
    && useradd --create-home --uid 1000 researcher \
    && install --directory --owner researcher /study

# Caches go to /tmp so that the image also works under another user ID, as with --user or Apptainer.
ENV XDG_CACHE_HOME=/tmp/neuromtl-cache MPLCONFIGDIR=/tmp/neuromtl-matplotlib
USER 1000
# Mount the folder with your data here. Runs are written beside it.
WORKDIR /study
CMD ["neuromtl-train"]
