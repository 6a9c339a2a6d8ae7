# docs/kubernetes.md explains these. Each name that ends in Secret or Claim names one that you have made.
image: bulkhead:0.1.0 # built from the Dockerfile, and pushed to your registry
imagePullSecrets: [] # [{name: registry}]

# Keys of model.json, for workers and gateways alike, such as {model: HuggingFaceTB/SmolLM3-3B}.
settings: {}
huggingFaceSecret: "" # with HF_TOKEN, for a gated model
modelRepositoryClaim: "" # your own repository in place of the image's, also one for the vLLM backend

worker:
  replicas: 2 # without autoscaling
  gpus: 1 # for each pod; 0 runs on the CPU
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 16Gi}
  probeModel: llm # the Triton model that the health probes call
  tritonArgs: []
  cacheClaim: "" # keeps weights and compiled kernels; several pods need ReadWriteMany
  tlsSecret: "" # with tls.crt, tls.key and ca.crt: mutual TLS between gateways and workers
  nodeSelector: {}
  tolerations: []

autoscaling: # of the workers; the metrics must be in the custom metrics API
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  targets: # each metric's mean for a pod
    vllm:num_requests_waiting: 4
    vllm:num_requests_running: 64

gateway:
  replicas: 2
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 2Gi}
  serviceType: ClusterIP # any other needs apiKeysSecret
  apiKeysSecret: "" # with keys.json, as for --api-keys; a change needs no restart
  tlsSecret: "" # with tls.crt and tls.key: TLS to clients
  args: [] # further flags of `bulkhead gateway`
  nodeSelector: {}
  tolerations: []

store: # of responses, which the gateways share
  urlSecret: "" # with `url`: your own Valkey or Redis, in place of the chart's
  passwordSecret: "" # with `password`; without it, the chart makes one
  image: valkey/valkey:8.1
  maxMemory: 768mb # keep it above --response-store-mb
  resources:
    requests: {cpu: 100m, memory: 1Gi}
    limits: {memory: 1Gi}

networkPolicy: # Triton's ports take no API key, so only the gateways may reach them
  enabled: true
  tritonClients: [] # more peers, such as [{podSelector: {matchLabels: {app: pipeline}}}]

serviceMonitor: # needs the Prometheus Operator
  enabled: false
  labels: {}

dashboard: # a ConfigMap for Grafana's sidecar
  enabled: false
