{{- if .Values.networkPolicy.enabled }}
{{- $labels := include "bulkhead.labels" (list . "worker") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "bulkhead.name" . }}-worker
  labels: {{ $labels }}
spec:
  podSelector:
    matchLabels: {{ $labels }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ include "bulkhead.labels" (list . "gateway") }}
        {{- range .Values.networkPolicy.tritonClients }}
        - {{ toJson . }}
        {{- end }}
    - ports: [{port: metrics}]
{{- end }}
