{{- define "gpuplan.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
{{- with .Values.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
volumeMounts:
  - {name: config, mountPath: /etc/gpuplan, readOnly: true}
  - {name: state, mountPath: /var/lib/gpuplan}
  - {name: tmp, mountPath: /tmp}
  {{- with .Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
{{- $config := include "gpuplan.config" . | fromYaml }}
{{- $name := include "gpuplan.fullname" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuplan.metadata" . | nindent 2 }}
spec:
  # There is one writer, so the old pod ends before the new one starts.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "gpuplan.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "gpuplan.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: planner
        # gpuplan follows its configuration as it runs. Only a change to its name or its servers needs a new pod.
        checksum/servers: {{ pick $config "name" "web" "prefect" "mlflow" | toYaml | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # `gpuplan pause` knows the planner's state folder by its machine's name, which must outlast a pod.
      hostname: {{ $name }}
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: planner
          args: [up]
          {{- include "gpuplan.container" . | nindent 10 }}
          env:
            - name: GPUPLAN_API_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "gpuplan.tokenSecret" . | quote }}, key: {{ .Values.apiToken.key | quote }}}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ int $config.web.port }}}
          # Not /health: the dashboard must stay in reach while it shows a fault. There is no liveness probe,
          # since `up` restarts its own processes, and outlasts a broken configuration that a new pod would refuse.
          readinessProbe:
            tcpSocket: {port: http}
          resources: {{- toYaml .Values.resources.planner | nindent 12 }}
        - name: watchdog
          args: [watchdog]
          {{- include "gpuplan.container" . | nindent 10 }}
          {{- with .Values.env }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          resources: {{- toYaml .Values.resources.watchdog | nindent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: state, persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
