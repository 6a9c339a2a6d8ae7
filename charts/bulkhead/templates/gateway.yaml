{{- $name := include "bulkhead.name" . }}
{{- $labels := include "bulkhead.labels" (list . "gateway") }}
{{- $gateway := .Values.gateway }}
{{- if and (ne $gateway.serviceType "ClusterIP") (not $gateway.apiKeysSecret) }}
{{- fail "a gateway that can be reached from outside the cluster needs gateway.apiKeysSecret" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  type: {{ $gateway.serviceType }}
  selector: {{ $labels }}
  ports:
    - {name: api, port: 9000, appProtocol: {{ if $gateway.tlsSecret }}https{{ else }}http{{ end }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-gateway
  labels: {{ $labels }}
spec:
  replicas: {{ $gateway.replicas }}
  progressDeadlineSeconds: 1800 # a gateway is ready only once a worker is
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "bulkhead.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 45 # 5 s of preStop, then the gateway's 30 s
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      containers:
        - name: gateway
          image: {{ quote .Values.image }}
          command:
            - bulkhead
            - gateway
            - --host=0.0.0.0
            - --model-repository=/models
            - --worker={{ $name }}-workers:8001
            {{- if $gateway.apiKeysSecret }}
            - --api-keys=/etc/bulkhead/keys/keys.json
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - --ssl-certfile=/etc/bulkhead/tls/tls.crt
            - --ssl-keyfile=/etc/bulkhead/tls/tls.key
            {{- end }}
            {{- if .Values.worker.tlsSecret }}
            - --worker-ssl-ca-certs=/etc/bulkhead/worker-tls/ca.crt
            - --worker-ssl-certfile=/etc/bulkhead/worker-tls/tls.crt
            - --worker-ssl-keyfile=/etc/bulkhead/worker-tls/tls.key
            {{- end }}
            {{- range $gateway.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "bulkhead.modelEnvironment" . | nindent 12 }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void} # the base image asks for every GPU
            {{- if .Values.store.urlSecret }}
            - {name: BULKHEAD_RESPONSE_STORE, valueFrom: {secretKeyRef: {name: {{ quote .Values.store.urlSecret }}, key: url}}}
            {{- else }}
            {{- include "bulkhead.storePassword" . | nindent 12 }}
            - {name: BULKHEAD_RESPONSE_STORE, value: "redis://:$(STORE_PASSWORD)@{{ $name }}-store:6379"}
            {{- end }}
          ports:
            - {name: api, containerPort: 9000}
          resources: {{ toJson $gateway.resources }}
          startupProbe:
            tcpSocket: {port: api}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe: # good while a worker is
            httpGet: {path: /health, port: api, scheme: {{ if $gateway.tlsSecret }}HTTPS{{ else }}HTTP{{ end }}}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe: # not /health: a restart here cannot bring a worker back
            tcpSocket: {port: api}
            periodSeconds: 10
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          {{- include "bulkhead.containerSecurity" . | nindent 10 }}
          volumeMounts:
            {{- include "bulkhead.sharedMounts" . | nindent 12 }}
            {{- if $gateway.apiKeysSecret }}
            - {name: keys, mountPath: /etc/bulkhead/keys, readOnly: true}
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - {name: tls, mountPath: /etc/bulkhead/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "bulkhead.sharedVolumes" . | nindent 8 }}
        {{- with $gateway.apiKeysSecret }}
        - {name: keys, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $gateway.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
