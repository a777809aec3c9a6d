# docs/guides/kubernetes.md gives the steps to install. `make reference` copies the comments below into the manual.

# gpuplan's configuration: what `gpuplan init kubernetes` wrote. The chart grants only the rights that it needs.
# `state_dir`, `kubernetes.kubeconfig` and `kubernetes.context` are ignored. Give passwords in `env`, never here.
# Helm reads a bare `007` or `no` as a number or a boolean, so put such names in quotes.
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
# The Secrets with which to pull it.
imagePullSecrets: []

rbac:
  # Queues and services that are back in shadow, but keep their rights so that `gpuplan release` can hand them back.
  # A queue keeps its Kueue AdmissionCheck too.
  keepApplyFor: []

# Lets `gpuplan drain --close` cordon nodes, by granting `patch` on them.
closeNodes: false

serviceAccount:
  # For a cloud's workload identity.
  annotations: {}

# The token of the dashboard, the API and /metrics. The chart makes one, and keeps it across upgrades, unless you
# name a Secret of your own. Name one if you deploy with `helm template`, as Argo CD does, or each rendering makes
# a new token. Restart the pod when you change that Secret.
apiToken:
  existingSecret: ""
  key: token

# Environment variables, written as in a pod. For example:
# `{name: PGPASSWORD, valueFrom: {secretKeyRef: {name: gpuplan-database, key: password}}}`.
env: []
# Secrets and ConfigMaps whose keys all become environment variables.
envFrom: []

# The Service of the dashboard, the API and /metrics. It speaks plain HTTP. Prefect and MLflow have no login, so they
# listen only in the pod: reach them with `kubectl -n gpuplan port-forward deploy/gpuplan 4200 5050`.
service:
  type: ClusterIP
  port: 8470
  annotations: {}

# Has the Prometheus Operator scrape /metrics with the token, as the job `gpuplan` that the example alerts expect.
# `labels` are those that your Prometheus selects its ServiceMonitors by.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# The volume of the state folder. An empty storageClass means the cluster's default. Uninstalling keeps the claim.
persistence:
  existingClaim: ""
  size: 10Gi
  storageClass: ""

priorityClasses:
  # Makes `gpuplan-serving` (20,000) and `gpuplan-job` (10,000), which let a service take its lent GPUs back.
  # Classes of your own work too, since gpuplan compares only the values. Uninstalling keeps the two classes.
  create: true

admissionPolicy:
  # Refuses a new pod with GPUs that could reach the planned nodes without passing through gpuplan. It needs
  # Kubernetes 1.30. A pod passes if it has one of gpuplan's classes, is a replica of a configured service, has
  # gpuplan's or Kueue's scheduling gate, or has the label `gpuplan/queue` or `gpuplan/workload`. The policy
  # prevents mistakes, and does not stop someone who writes those on purpose. It does not see claims on devices.
  enabled: false
  # Namespaces that it does not apply to. Add that of your GPU operator, whose validators ask for GPUs.
  exemptNamespaces: [kube-system]
  # The labels of the planned nodes. With none, every node is planned. A pod passes if its own selector or required
  # affinity keeps it off them.
  nodeSelector: {}
  # Classes of your own whose pods pass.
  priorityClasses: []
  # The resources that it guards, as a regular expression.
  resources: (nvidia|amd)[.]com/(gpu|mig-).*

# The requests and limits of the containers that run `gpuplan up` and `gpuplan watchdog`.
resources:
  planner:
    requests: {cpu: "2", memory: 4Gi}
  watchdog:
    requests: {cpu: 100m, memory: 512Mi}

# The nodes on which gpuplan's own pod may run.
nodeSelector: {}
# The pod's tolerations.
tolerations: []
# The pod's affinity.
affinity: {}
# The pod's PriorityClass.
priorityClassName: ""
# More annotations for the pod.
podAnnotations: {}
# More labels for the pod.
podLabels: {}

# The pod's security context. With `securityContext`, it meets the restricted Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
# The security context of both containers.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# More volumes, such as one with a private certificate authority that SSL_CERT_FILE names.
extraVolumes: []
# Where both containers mount them.
extraVolumeMounts: []

# The name of the chart's objects. By default it is the release's name, with `-gpuplan` unless it has that word.
fullnameOverride: ""
