{{- if .Values.priorityClasses.create }}
# Serving outranks planned jobs, and those outrank pods with no class. Helm keeps both classes when it
# uninstalls, since a pod that names a missing class is refused.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuplan-serving
  annotations: {helm.sh/resource-policy: keep}
value: 20000
description: For the replicas of services that lend their GPUs through gpuplan.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuplan-job
  annotations: {helm.sh/resource-policy: keep}
value: 10000
description: For the pods of jobs in gpuplan's queues.
{{- end }}
