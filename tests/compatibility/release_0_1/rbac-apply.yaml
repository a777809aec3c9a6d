# What applying needs besides. It creates and deletes nothing, and reads no secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuplan-apply}
rules:
  # Suspend and resume Jobs. Their start time must be cleared before their gate can be changed.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, patch]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [patch]}
  # Pin pods, lift their gates, and choose the replica that goes.
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
  # Scale services, or set their floors.
  - {apiGroups: [apps], resources: [deployments/scale], verbs: [patch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [patch]}
  - {apiGroups: [keda.sh], resources: [scaledobjects], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuplan-apply}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuplan-apply}
subjects:
  - {kind: ServiceAccount, name: gpuplan, namespace: gpuplan}
