"""Kubernetes objects, as the API server and `kubectl get -o json` print them, read as jobs and attempts."""
