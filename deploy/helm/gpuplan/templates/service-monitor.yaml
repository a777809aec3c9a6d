{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gpuplan.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) (.Values.serviceMonitor.labels | default dict) (include "gpuplan.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  # The example alerts expect job="gpuplan", whatever the release is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "gpuplan.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval | quote }}
      # gpuplan's own label `service` must not give way to the scrape's.
      honorLabels: true
      authorization:
        type: Bearer
        credentials: {name: {{ include "gpuplan.tokenSecret" . | quote }}, key: {{ .Values.apiToken.key | quote }}}
{{- end }}
