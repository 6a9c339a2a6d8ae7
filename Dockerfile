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

# torch is the large layer, so it comes before the source.
COPY constraints.txt docker/environment.sh /src/
RUN /src/environment.sh /opt/bulkhead /src/constraints.txt

COPY . /src
RUN /opt/bulkhead/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[engine,documents]" \
    && ln -s /opt/bulkhead/bin/bulkhead /usr/local/bin/ \
    && bulkhead init --backend-directory /opt/tritonserver/backends \
    && useradd --uid 10001 --user-group --create-home bulkhead \
    && install -d -o bulkhead -g bulkhead /home/bulkhead/.cache

ARG MODEL=ibm-granite/granite-4.0-350m
# With WEIGHTS=true the image holds the model's files, and starts without a network.
ARG WEIGHTS=false
RUN --mount=type=secret,id=hf_token --mount=type=cache,target=/tmp/hub \
    HF_HOME=/tmp/hub HF_TOKEN_PATH=/run/secrets/hf_token \
    bulkhead init /models --model "$MODEL" "$([ "$WEIGHTS" = false ] && echo --no-weights || echo --weights)"

USER 10001:10001
ENV HOME=/home/bulkhead
WORKDIR /home/bulkhead
EXPOSE 8000 8001 8002 9000

# Before release 26.03, Triton calls a model ready whose engine has stopped. An answer to this needs a live one.
# With a repository of your own, name one of its models.
ENV PROBE_MODEL=llm
HEALTHCHECK --interval=10s --timeout=10s --start-period=15m \
    CMD ["sh", "-c", "curl -fsS -o /dev/null -d '{\"probe\": true}' http://127.0.0.1:8000/v2/models/$PROBE_MODEL/generate"]

CMD ["tritonserver", "--model-repository=/models"]
