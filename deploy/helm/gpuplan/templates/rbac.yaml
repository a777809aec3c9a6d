{{- $table := .Files.Get "rights.yaml" | fromYaml }}
{{- $rules := dict "observe" $table.always.observe "apply" list }}
{{- range .Values.config.kubernetes.kinds }}
{{- $needs := get $table.workloads . }}
{{- $_ := set $rules "observe" (concat $rules.observe $needs.observe) }}
{{- $_ := set $rules "apply" (concat $rules.apply $needs.apply) }}
{{- end }}
{{- range .Values.config.services }}
{{- $needs := get $table.services (.kind | default "Deployment") }}
{{- $_ := set $rules "observe" (concat $rules.observe $needs.observe) }}
{{- $_ := set $rules "apply" (concat $rules.apply $needs.apply) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}
{{- range $purpose, $granted := $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $.Release.Name }}-{{ $purpose }}}
rules: {{ $granted | uniq | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $.Release.Name }}-{{ $purpose }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $.Release.Name }}-{{ $purpose }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.Release.Name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
