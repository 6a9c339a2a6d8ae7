{{- range $component := list "worker" "gateway" }}
{{- $labels := include "bulkhead.labels" (list $ $component) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "bulkhead.name" $ }}-{{ $component }}
  labels: {{ $labels }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ $labels }}
{{- end }}
