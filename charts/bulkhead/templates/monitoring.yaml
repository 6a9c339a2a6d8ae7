{{- $name := include "bulkhead.name" . }}
{{- if .Values.serviceMonitor.enabled }}
{{- range $component, $port := dict "worker" "metrics" "gateway" "api" }}
{{- $labels := include "bulkhead.labels" (list $ $component) }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{ merge (fromYaml $labels) $.Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{ $labels }}
  endpoints:
    - port: {{ $port }}
      interval: 15s
      {{- if and (eq $component "gateway") $.Values.gateway.tlsSecret }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true} # Prometheus calls each pod by its address, and sends it no secret
      {{- end }}
{{- end }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {grafana_dashboard: "1"}
data:
  bulkhead.json: {{ .Files.Get "dashboard.json" | quote }}
{{- end }}
