# One image for the worker (its default command) and for `bulkhead gateway`. docs/deployment.md explains it.
# Any NGC release from 24.11 on; earlier ones have Python 3.10.
ARG TRITON_TAG=26.09

FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}-py3

# The compiler builds the CPU kernels now, and the GPU kernels' launchers when the server starts.
# The base image's tag decides the distribution, so these cannot be pinned here.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# Triton's stub embeds the system's Python, and finds our packages through these.
ENV PATH=/opt/bulkhead/bin:$PATH \
    PYTHONPATH=/opt/bulkhead/site-packages \
    PIP_NO_CACHE_DIR=1

# torch is the large layer, so it comes before the source.
COPY constraints.txt /src/
RUN python3 -m venv /opt/bulkhead \
    && ln -s /opt/bulkhead/lib/python3.*/site-packages /opt/bulkhead/site-packages \
    && pip install --constraint /src/constraints.txt torch

ARG MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
COPY . /src
RUN pip install --constraint /src/constraints.txt "/src[engine]" \
    && bulkhead init /models --model "$MODEL" \
    && useradd --uid 10001 --user-group --create-home bulkhead \
    && install -d -o bulkhead -g bulkhead /home/bulkhead/.cache

USER 10001:10001
ENV HOME=/home/bulkhead
WORKDIR /home/bulkhead
EXPOSE 8000 8001 8002 9000

# Triton's own health routes stay good after a model's process has died. An answer to this needs a live engine.
HEALTHCHECK --interval=10s --timeout=10s --start-period=15m \
    CMD ["curl", "-fsS", "-o", "/dev/null", "-d", "{\"probe\": true}", "http://127.0.0.1:8000/v2/models/llm/generate"]

CMD ["tritonserver", "--model-repository=/models", "--disable-auto-complete-config"]
