apiVersion: v2
name: bulkhead
description: Structured LLM output on Triton Inference Server, with a gateway for OpenAI's and Anthropic's APIs
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
