{{- $config := include "gpuplan.config" . | fromYaml }}
{{- if not $config.nodes }}
{{- fail "config.nodes is empty. Run `gpuplan init kubernetes`, and put what it writes under `config` in your values." }}
{{- end }}
{{- if regexMatch "^(127\\.|::1$|localhost$)" (lower $config.web.host) }}
{{- fail "config.web.host is a loopback address, which the Service cannot reach. Remove it: the chart guards the server with a token." }}
{{- end }}
{{- /* gpuplan refuses these too, but by then they would be in the ConfigMap. */}}
{{- range $name := list "database" "prometheus" "prefect" "mlflow" }}
{{- $section := get $config $name | default dict }}
{{- if or (hasKey $section "password") (hasKey $section "token") (regexMatch "://[^/@]*:[^/]*@|[?&]password=" ($section.url | default "")) }}
{{- fail (printf "config.%s holds a password or a token. Take it out, and give it from a Secret in `env`." $name) }}
{{- end }}
{{- end }}
{{- range $header, $_ := ($config.prometheus | default dict).headers }}
{{- if regexMatch "(?i)authorization|cookie|token|secret|password|api-?key" $header }}
{{- fail (printf "config.prometheus.headers: %s holds a secret. Name its variable in headers_env, and give that from a Secret in `env`." $header) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuplan.metadata" . | nindent 2 }}
data:
  gpuplan.yaml: |
    {{- include "gpuplan.config" . | nindent 4 }}
