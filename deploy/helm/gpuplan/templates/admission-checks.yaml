{{- /* Kueue asks gpuplan about the Workloads of each ClusterQueue that lists one of these. */}}
{{- if has "Kueue" (include "gpuplan.config" . | fromYaml).kubernetes.kinds }}
{{- range (include "gpuplan.applied" . | fromYaml).queues }}
{{- if not (regexMatch "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$" .name) }}
{{- fail (printf "config.queues: '%s' cannot name an AdmissionCheck. Use small letters, digits and hyphens." .name) }}
{{- end }}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: AdmissionCheck
metadata:
  name: {{ .name | quote }}
  labels: {{- include "gpuplan.labels" $ | nindent 4 }}
spec:
  controllerName: gpuplan/planner
{{- end }}
{{- end }}
