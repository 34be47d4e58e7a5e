# From the root of the checkout: docker build --file deploy/Dockerfile --tag tritune:0.3.0 .
ARG TRITON_VERSION=26.09
# The vLLM and TensorRT-LLM backends are only in the flavours vllm-python-py3 and trtllm-python-py3.
ARG TRITON_FLAVOUR=py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_VERSION}-${TRITON_FLAVOUR}

COPY . /tmp/tritune
# A virtual environment that is not on PATH, so that the models keep the image's own packages.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv fonts-dejavu-core fonts-wqy-microhei \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/tritune \
    && /opt/tritune/bin/pip install --no-cache-dir /tmp/tritune \
    && ln -s /opt/tritune/bin/tritune /opt/tritune/bin/tritune-agent /usr/local/bin/ \
    && rm -rf /tmp/tritune

# The version is pinned because pip would otherwise take an empty 0.1.0 where glibc is older than 2.38.
ARG PERF_ANALYZER_VERSION=2.60.0
# The package's own command is a wrapper that always exits 0, so the link and the check use the binary behind it.
RUN /opt/tritune/bin/pip install --no-cache-dir --no-deps --only-binary=:all: --target /opt/perf-analyzer \
        "perf-analyzer==${PERF_ANALYZER_VERSION}" \
    && ln -sf /opt/perf-analyzer/perf_analyzer/bin/perf_analyzer /usr/local/bin/perf_analyzer \
    && /usr/local/bin/perf_analyzer --version

EXPOSE 7710
# NVIDIA's ENTRYPOINT stays, as it sets up CUDA's compatibility libraries before it runs this.
CMD ["tritune-agent", "serve", "--listen=0.0.0.0:7710", "--key=/etc/tritune/agent.key", "--state-dir=/var/lib/tritune"]
