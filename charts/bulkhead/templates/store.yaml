{{- if not .Values.store.urlSecret }}
{{- $name := printf "%s-store" (include "bulkhead.name" .) }}
{{- $labels := include "bulkhead.labels" (list . "store") }}
{{- if not .Values.store.passwordSecret }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
data: # an upgrade keeps the password
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  replicas: 1
  strategy: {type: Recreate} # two at once would each have half of the responses
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "bulkhead.pod" . | nindent 6 }}
      containers:
        - name: valkey
          image: {{ quote .Values.store.image }}
          command: [valkey-server, --requirepass, $(STORE_PASSWORD), --maxmemory, {{ quote .Values.store.maxMemory }}, --save, ""]
          env:
            {{- include "bulkhead.storePassword" . | nindent 12 }}
          ports:
            - {name: valkey, containerPort: 6379}
          resources: {{ toJson .Values.store.resources }}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          {{- include "bulkhead.containerSecurity" . | nindent 10 }}
{{- end }}
