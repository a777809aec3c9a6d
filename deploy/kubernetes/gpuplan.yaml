# The planner and its watchdog. Put in your own configuration, and the image that you built.
apiVersion: v1
kind: ConfigMap
metadata: {name: gpuplan, namespace: gpuplan}
data:
  gpuplan.yaml: |
    state_dir: /var/lib/gpuplan/state
    kubernetes: {}
    nodes:
      - {name: gpu, names: [gpu-1, gpu-2], gpus: 8}
    queues:
      - {name: batch, apply: false}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: gpuplan, namespace: gpuplan}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpuplan, namespace: gpuplan}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: gpuplan}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuplan}
    spec:
      serviceAccountName: gpuplan
      # `gpuplan pause` knows the planner's state folder by its machine's name, which must outlast a pod.
      hostname: gpuplan
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: planner
          image: &image gpuplan:0.2.0
          args: [up]
          resources:
            requests: {cpu: "2", memory: 4Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: config, mountPath: /etc/gpuplan, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuplan}
            - {name: tmp, mountPath: /tmp}
        - name: watchdog
          image: *image
          args: [watchdog]
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext: *confined
          volumeMounts: *mounts
      volumes:
        - {name: config, configMap: {name: gpuplan}}
        - {name: state, persistentVolumeClaim: {claimName: gpuplan}}
        - {name: tmp, emptyDir: {}}
