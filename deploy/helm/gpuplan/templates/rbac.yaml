{{- /* rights.yaml says what each kind needs, to observe and to apply. */}}
{{- $table := .Files.Get "rights.yaml" | fromYaml }}
{{- $config := include "gpuplan.config" . | fromYaml }}
{{- $applied := include "gpuplan.applied" . | fromYaml }}
{{- $name := include "gpuplan.fullname" . }}
{{- $observe := $table.always.observe }}
{{- $apply := list }}
{{- if or $applied.queues $applied.services }}
{{- $apply = $table.always.apply }}
{{- end }}
{{- if .Values.closeNodes }}
{{- $apply = append $apply (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "patch")) }}
{{- end }}
{{- range $config.kubernetes.kinds }}
{{- $needs := get $table.workloads . }}
{{- if not $needs }}
{{- fail (printf "config.kubernetes.kinds: '%s' is not known; choose from %s." . (keys $table.workloads | sortAlpha | join ", ")) }}
{{- end }}
{{- $observe = concat $observe $needs.observe }}
{{- if $applied.queues }}
{{- $apply = concat $apply $needs.apply }}
{{- end }}
{{- end }}
{{- range $index, $service := $config.services }}
{{- $needs := get $table.services (.kind | default "Deployment") }}
{{- if not $needs }}
{{- fail (printf "config.services[%d].kind: '%s' is not known; choose from %s." $index .kind (keys $table.services | sortAlpha | join ", ")) }}
{{- end }}
{{- $observe = concat $observe $needs.observe }}
{{- if has $service $applied.services }}
{{- $apply = concat $apply $needs.apply }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuplan.metadata" . | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- range $purpose, $rules := dict "observe" $observe "apply" $apply }}
{{- if $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ $purpose }}
  labels: {{- include "gpuplan.labels" $ | nindent 4 }}
rules: {{- $rules | uniq | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-{{ $purpose }}
  labels: {{- include "gpuplan.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ $purpose }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
