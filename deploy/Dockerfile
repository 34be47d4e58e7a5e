# From the root of the checkout: docker build --file deploy/Dockerfile --tag tritune:0.1.0 .
ARG TRITON_VERSION=26.09
# The server's image has every backend, and the SDK's has perf_analyzer.
FROM nvcr.io/nvidia/tritonserver:${TRITON_VERSION}-py3-sdk AS sdk
RUN cp --dereference "$(command -v perf_analyzer)" /tmp/perf_analyzer

FROM nvcr.io/nvidia/tritonserver:${TRITON_VERSION}-py3
COPY --from=sdk /tmp/perf_analyzer /usr/local/bin/perf_analyzer
COPY . /tmp/tritune
# A virtual environment that is not on PATH, so that the models keep the image's own packages.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv fonts-dejavu-core fonts-wqy-microhei \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/tritune \
    && /opt/tritune/bin/pip install --no-cache-dir /tmp/tritune \
    && ln -s /opt/tritune/bin/tritune /opt/tritune/bin/tritune-agent /usr/local/bin/ \
    && rm -rf /tmp/tritune \
    && perf_analyzer --version
EXPOSE 7710
CMD ["tritune-agent", "serve", "--listen=0.0.0.0:7710", "--key=/etc/tritune/agent.key", "--state-dir=/var/lib/tritune"]
