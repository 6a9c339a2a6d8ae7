#!/usr/bin/env bash
# A guided answer, a stream and a refusal, over Triton's HTTP port.
# usage: http_curl.sh [http://HOST:HTTP_PORT]
set -euo pipefail
model=${1:-http://localhost:8000}/v2/models/llm

# Triton takes no objects here, so a schema travels as a string.
curl -sS -w '\n' "$model/generate" -d '{
  "text_input": "The capital of France, as JSON: ",
  "guided_decoding_guide_type": "json_schema",
  "guided_decoding_guide": "{\"properties\": {\"city\": {\"enum\": [\"Paris\", \"Rome\"]}}, \"required\": [\"city\"], \"type\": \"object\"}",
  "exclude_input_in_output": true,
  "temperature": 0
}'

curl -sS -N "$model/generate_stream" -d '{"text_input": "one, two,", "stream": true, "max_tokens": 4, "temperature": 0}'

curl -sS -w ' HTTP %{http_code}\n' "$model/generate" -d '{
  "text_input": "A room number: ",
  "guided_decoding_guide_type": "regex",
  "guided_decoding_guide": "(room-[0-9]{2}"
}'
