# A gang of two pods, which waits until gpuplan starts it.
apiVersion: batch/v1
kind: Job
metadata:
  name: fine-tune
  labels: {gpuplan/queue: batch}
  annotations:
    gpuplan/job: '{"kind": "training", "model": "llama-3-8b", "checkpointable": true}'
spec:
  suspend: true
  completionMode: Indexed
  completions: 2
  parallelism: 2
  activeDeadlineSeconds: 14400
  template:
    spec:
      # Use this line once gpuplan's PriorityClasses are installed. Without them, no pod could be made.
      # priorityClassName: gpuplan-job
      restartPolicy: Never
      containers:
        - name: train
          image: my-trainer:1.0
          resources:
            limits: {nvidia.com/gpu: 8}
