{{- define "gpuplan.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-gpuplan" .Release.Name) (contains "gpuplan" .Release.Name) }}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "gpuplan.selectorLabels" -}}
app.kubernetes.io/name: gpuplan
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuplan.labels" -}}
{{ include "gpuplan.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The metadata of an object that has the release's name, in its namespace. */}}
{{- define "gpuplan.metadata" -}}
name: {{ include "gpuplan.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "gpuplan.labels" . | nindent 2 }}
{{- end }}

{{- define "gpuplan.tokenSecret" -}}
{{ .Values.apiToken.existingSecret | default (include "gpuplan.fullname" .) }}
{{- end }}

{{/* The configuration as the pod has it: its state is on the volume, it connects as the service account, and the Service can reach it. */}}
{{- define "gpuplan.config" -}}
{{- $config := deepCopy .Values.config }}
{{- $kubernetes := omit ($config.kubernetes | default dict) "kubeconfig" "context" }}
{{- if not (hasKey $kubernetes "kinds") }}
{{- $_ := set $kubernetes "kinds" (list "Job") }}
{{- end }}
{{- $_ := set $config "kubernetes" $kubernetes }}
{{- $_ := set $config "state_dir" "/var/lib/gpuplan/state" }}
{{- $_ := set $config "web" (merge ($config.web | default dict) (dict "host" "0.0.0.0" "port" 8470)) }}
{{- toYaml $config }}
{{- end }}

{{/* The `queues` and the `services` that gpuplan gets the rights to change. */}}
{{- define "gpuplan.applied" -}}
{{- $applied := dict "queues" list "services" list }}
{{- $kept := .Values.rbac.keepApplyFor | default list }}
{{- $unknown := $kept }}
{{- range $section := list "queues" "services" }}
{{- range get $.Values.config $section | default list }}
{{- $unknown = without $unknown .name }}
{{- if or .apply (has .name $kept) }}
{{- $_ := set $applied $section (append (get $applied $section) .) }}
{{- end }}
{{- end }}
{{- end }}
{{- range $unknown }}
{{- fail (printf "rbac.keepApplyFor: '%s' is in neither config.queues nor config.services. Keep it there until it is handed back." .) }}
{{- end }}
{{- toYaml $applied }}
{{- end }}
