# docs/kubernetes-install.md explains these values.

# gpuplan's configuration: what `gpuplan init kubernetes` wrote. The chart grants only the rights that it needs.
# `state_dir`, `kubernetes.kubeconfig` and `kubernetes.context` are ignored. Give passwords in `env`, never here.
config:
  kubernetes:
    kinds: [Job]
  nodes: []
  queues: []
  services: []

# The image that you built from the Dockerfile. The tag defaults to the chart's appVersion.
image:
  repository: gpuplan
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

rbac:
  # Queues and services that are back in shadow, but keep their rights so that `gpuplan release` can hand them back.
  keepApplyFor: []

# Lets `gpuplan drain --close` cordon nodes, by granting `patch` on them.
closeNodes: false

serviceAccount:
  annotations: {}

# The token of the dashboard, the API and /metrics. The chart makes one unless you name a Secret of your own.
# Name one if you deploy with `helm template`, as Argo CD does, or each rendering makes a new token.
apiToken:
  existingSecret: ""
  key: token

# Environment variables, written as in a pod. For example:
#   - name: PGPASSWORD
#     valueFrom: {secretKeyRef: {name: gpuplan-database, key: password}}
env: []
envFrom: []

service:
  type: ClusterIP
  port: 8470
  annotations: {}

# It needs the Prometheus Operator. `labels` are those that your Prometheus selects its ServiceMonitors by.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# The volume of the state folder. An empty storageClass means the cluster's default.
persistence:
  existingClaim: ""
  size: 10Gi
  storageClass: ""

# The PriorityClasses that let a service take its lent GPUs back.
priorityClasses:
  create: true

# A policy that keeps GPU pods that bypass the queue off the planned nodes.
admissionPolicy:
  enabled: false
  exemptNamespaces: [kube-system]
  # The labels of the planned nodes. With none, every node is planned.
  nodeSelector: {}
  # Classes of your own whose pods pass.
  priorityClasses: []
  # The resources that it guards, as a regular expression.
  resources: (nvidia|amd)[.]com/(gpu|mig-).*

resources:
  planner:
    requests: {cpu: "2", memory: 4Gi}
  watchdog:
    requests: {cpu: 100m, memory: 512Mi}

# Where gpuplan's own pod runs.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

podAnnotations: {}
podLabels: {}

# These meet the restricted Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# For both containers, such as a private certificate authority that SSL_CERT_FILE names.
extraVolumes: []
extraVolumeMounts: []

fullnameOverride: ""
