"""A validating webhook on loopback, which refuses the edits that the real operators' webhooks refuse.

It also holds Jobs to the rule of Kubernetes 1.36, which the control plane under test does not have yet.
"""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
GROUPS = ["batch", "jobset.x-k8s.io", "trainer.kubeflow.org", "ray.io", "kueue.x-k8s.io"]


def job(old, new):
    if old["spec"]["template"] != new["spec"]["template"] and old["status"].get("active"):
        yield "the template of a Job with active pods is immutable"


def jobset(old, new):
    def fixed(obj):
        jobs = deepcopy(obj["spec"]["replicatedJobs"])
        for template in (each["template"]["spec"]["template"] for each in jobs):
            if old["spec"].get("suspend") or new["spec"].get("suspend"):
                template.pop("metadata", None)
                for key in ("nodeSelector", "tolerations", "schedulingGates"):
                    template["spec"].pop(key, None)
        return jobs

    if fixed(old) != fixed(new):
        yield "spec.replicatedJobs is immutable"


def trainjob(old, new):
    if old["spec"].get("runtimePatches") != new["spec"].get("runtimePatches"):
        if not (old["spec"]["suspend"] or new["spec"]["suspend"]):
            yield "runtimePatches can only change while the TrainJob is suspended"
        if any(status["active"] for status in old.get("status", {}).get("jobsStatus", ())):
            yield "runtimePatches cannot change while a replicated job is active"


def rayjob(old, new):
    if new["spec"].get("suspend") and not new["spec"].get("shutdownAfterJobFinishes"):
        yield "a RayJob with shutdownAfterJobFinishes set to false is not allowed to be suspended"


def workload(old, new):
    before = {check["name"]: check for check in old.get("status", {}).get("admissionChecks", ())}
    for check in new.get("status", {}).get("admissionChecks", ()):
        earlier, updates = before.get(check["name"], {}), check.get("podSetUpdates")
        if check["state"] == earlier.get("state") == "Ready" and updates != earlier.get("podSetUpdates"):
            yield "podSetUpdates are immutable while the check is Ready"
        if updates and {u["name"] for u in updates} != {each["name"] for each in new["spec"]["podSets"]}:
            yield "there must be one podSetUpdate for each pod set"


RULES = {rule.__name__: rule for rule in (job, jobset, trainjob, rayjob, workload)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        rule = RULES.get(request["kind"]["kind"].lower())
        faults = "; ".join(rule(request["oldObject"], request["object"])) if rule else ""
        if faults:
            self.server.refused.append((request["userInfo"]["username"], faults))
        review["response"] = {"uid": request["uid"], "allowed": not faults, "status": {"message": faults}}
        body = json.dumps(review).encode()
        head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self.wfile.write(head.encode() + body)

    def log_message(self, *_):
        pass


@contextmanager
def validating(cluster):
    """Yields a list of what has been refused, and to whom."""
    context, certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cluster.folder / "tls.crt"
    context.load_cert_chain(certificate, cluster.folder / "tls.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket, server.refused = context.wrap_socket(server.socket, server_side=True), []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hook = {
            "name": "operators.test.invalid",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_port}",
                "caBundle": base64.b64encode(certificate.read_bytes()).decode(),
            },
            "rules": [
                {
                    "apiGroups": GROUPS,
                    "apiVersions": ["*"],
                    "operations": ["UPDATE"],
                    "resources": ["*", "workloads/status"],
                }
            ],
        }
        cluster.call("POST", CONFIGURATIONS, {"metadata": {"name": "operators"}, "webhooks": [hook]})
        try:
            yield server.refused
        finally:
            cluster.call("DELETE", f"{CONFIGURATIONS}/operators")
            server.shutdown()
