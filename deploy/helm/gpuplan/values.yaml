config:
  kubernetes:
    kinds: [Job]
  queues: []
  services: []
