# Triton workers, one GPU each. docs/deployment.md explains the choices.
apiVersion: v1
kind: ConfigMap
metadata:
  name: bulkhead
data:
  # Workers and gateway share these, so that both render the same prompts.
  BULKHEAD_SETTINGS: '{"model": "ibm-granite/granite-4.0-350m"}'
---
apiVersion: v1
kind: Service
metadata:
  name: bulkhead-workers
spec:
  clusterIP: None # the name resolves to every ready pod, and the gateway chooses among them
  selector:
    app.kubernetes.io/name: bulkhead-worker
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bulkhead-worker
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # an update needs no spare GPU
  selector:
    matchLabels:
      app.kubernetes.io/name: bulkhead-worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bulkhead-worker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60 # 15 s of preStop, then Triton's 30 s
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: triton
          image: bulkhead:0.1.0
          envFrom:
            - configMapRef: {name: bulkhead}
            - secretRef: {name: hugging-face, optional: true} # HF_TOKEN, for a gated model
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 180
          # Triton's own health routes stay good after a model's process has died. This goes through a front
          # model to the engine.
          readinessProbe:
            exec:
              command: [curl, -fsS, -d, '{"probe": true}', "http://127.0.0.1:8000/v2/models/llm_infer/generate"]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            exec:
              command: [curl, -fsS, -d, '{"probe": true}', "http://127.0.0.1:8000/v2/models/llm_infer/generate"]
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          lifecycle:
            preStop: # go on serving until the gateways have seen this pod leave the service
              exec: {command: [sleep, "15"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/bulkhead}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: shm # requests pass through it, and the default is 64 MB
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: home # weights and compiled kernels; a persistent volume spares the download
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bulkhead-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: bulkhead-worker
