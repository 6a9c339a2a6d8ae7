{{- define "bulkhead.name" -}}
{{ ternary .Release.Name (printf "%s-bulkhead" .Release.Name) (contains "bulkhead" .Release.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{/* Takes a list of the root and the component. */}}
{{- define "bulkhead.labels" -}}
{app.kubernetes.io/name: bulkhead, app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}, app.kubernetes.io/component: {{ last . }}}
{{- end }}

{{- define "bulkhead.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false # they would be named BULKHEAD_*
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
{{- end }}

{{- define "bulkhead.containerSecurity" -}}
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{/* Workers and gateways share these, so that both render the same prompts. */}}
{{- define "bulkhead.modelEnvironment" -}}
- {name: BULKHEAD_SETTINGS, value: {{ toJson .Values.settings | quote }}}
{{- with .Values.huggingFaceSecret }}
- {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: HF_TOKEN}}}
{{- end }}
{{- end }}

{{- define "bulkhead.sharedMounts" -}}
- {name: home, mountPath: /home/bulkhead}
- {name: tmp, mountPath: /tmp}
{{- if .Values.modelRepositoryClaim }}
- {name: models, mountPath: /models, readOnly: true}
{{- end }}
{{- if .Values.worker.tlsSecret }}
- {name: worker-tls, mountPath: /etc/bulkhead/worker-tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "bulkhead.sharedVolumes" -}}
- {name: home, emptyDir: {}}
- {name: tmp, emptyDir: {}}
{{- with .Values.modelRepositoryClaim }}
- {name: models, persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
{{- end }}
{{- with .Values.worker.tlsSecret }}
- {name: worker-tls, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end }}

{{- define "bulkhead.storePassword" -}}
- name: STORE_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ .Values.store.passwordSecret | default (printf "%s-store" (include "bulkhead.name" .)) | quote }}, key: password}
{{- end }}
