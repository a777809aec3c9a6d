{{- if not .Values.apiToken.existingSecret }}
{{- /* An upgrade keeps the token. */}}
{{- $before := lookup "v1" "Secret" .Release.Namespace (include "gpuplan.fullname" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpuplan.metadata" . | nindent 2 }}
data:
  {{ .Values.apiToken.key | quote }}: {{ dig "data" .Values.apiToken.key (randAlphaNum 48 | b64enc) $before | quote }}
{{- end }}
