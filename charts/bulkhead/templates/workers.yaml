{{- $name := include "bulkhead.name" . }}
{{- $labels := include "bulkhead.labels" (list . "worker") }}
{{- $worker := .Values.worker }}
{{- $probe := list "curl" "-fsS" "-d" "{\"probe\": true}" (printf "http://127.0.0.1:8000/v2/models/%s/generate" $worker.probeModel) }}
{{- $resources := deepCopy $worker.resources }}
{{- if $worker.gpus }}
{{- $ranks := mul (.Values.settings.tensor_parallel_size | default 1) (.Values.settings.pipeline_parallel_size | default 1) }}
{{- if gt (int $ranks) (int $worker.gpus) }}
{{- fail "worker.gpus is less than settings.tensor_parallel_size times settings.pipeline_parallel_size" }}
{{- end }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $worker.gpus)) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-workers
  labels: {{ $labels }}
spec:
  clusterIP: None # the name resolves to every ready pod, and the gateway chooses among them
  selector: {{ $labels }}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-worker
  labels: {{ $labels }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  progressDeadlineSeconds: 1800 # longer than the startup probe waits
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # an update needs no spare GPU
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "bulkhead.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 60 # 15 s of preStop, then Triton's 30 s
      nodeSelector: {{ toJson $worker.nodeSelector }}
      tolerations: {{ toJson $worker.tolerations }}
      containers:
        - name: triton
          image: {{ quote .Values.image }}
          args: # for the entrypoint of NGC's image
            - tritonserver
            - --model-repository=/models
            {{- if $worker.tlsSecret }}
            - --grpc-use-ssl-mutual=true
            - --grpc-server-cert=/etc/bulkhead/worker-tls/tls.crt
            - --grpc-server-key=/etc/bulkhead/worker-tls/tls.key
            - --grpc-root-cert=/etc/bulkhead/worker-tls/ca.crt
            {{- end }}
            {{- range $worker.tritonArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "bulkhead.modelEnvironment" . | nindent 12 }}
            {{- if not $worker.gpus }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void} # the base image asks for every GPU
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources: {{ toJson $resources }}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 180
          # Triton's own health routes can stay good after a model's process has died. A probe needs a live engine.
          readinessProbe:
            exec: {command: {{ toJson $probe }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            exec: {command: {{ toJson $probe }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          lifecycle:
            preStop: # go on serving until the gateways have seen this pod leave the service
              exec: {command: [sleep, "15"]}
          {{- include "bulkhead.containerSecurity" . | nindent 10 }}
          volumeMounts:
            {{- include "bulkhead.sharedMounts" . | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
            {{- if $worker.cacheClaim }}
            - {name: cache, mountPath: /home/bulkhead/.cache}
            {{- end }}
      volumes:
        {{- include "bulkhead.sharedVolumes" . | nindent 8 }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}} # requests pass through it, and the default is 64 MB
        {{- with $worker.cacheClaim }}
        - {name: cache, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
