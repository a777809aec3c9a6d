{{- $own := .Values.admissionPolicy }}
{{- if $own.enabled }}
{{- $classes := concat (list "gpuplan-serving" "gpuplan-job") ($own.priorityClasses | default list) }}
{{- $planned := dict }}
{{- range $key, $value := $own.nodeSelector }}
{{- $_ := set $planned $key (toString $value) }}
{{- end }}
{{- $services := list }}
{{- range .Values.config.services }}
{{- $services = append $services (printf "%s %s" (.kind | default "Deployment") .deployment) }}
{{- end }}
# Refuses a pod with GPUs that could reach the planned nodes without passing through gpuplan.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuplan-planned-pools
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: asks-for-gpus
      expression: |-
        (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name,
            name.matches({{ printf "^(%s)$" $own.resources | toJson }}) && string(c.resources.limits[name]) != "0"))
  variables:
    # The labels of the planned nodes. With none, every node is planned.
    - name: planned
      expression: |-
        {{ toJson $planned }}
    # The services that need no priority class, each like "Deployment serving/chat".
    - name: services
      expression: |-
        {{ toJson $services }}
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: hasClass
      expression: |-
        object.spec.?priorityClassName.orValue("") in {{ toJson $classes }}
    - name: isQueued
      expression: |-
        "gpuplan/queue" in variables.labels || "gpuplan/workload" in variables.labels ||
        object.spec.?schedulingGates.orValue([]).exists(gate,
          gate.name in ["gpuplan/placement", "kueue.x-k8s.io/admission"])
    - name: isReplica
      expression: |-
        variables.services.exists(service,
          service == "LeaderWorkerSet " + request.namespace + "/" +
            variables.labels[?"leaderworkerset.sigs.k8s.io/name"].orValue("") ||
          service == "InferenceService " + request.namespace + "/" +
            variables.labels[?"serving.kserve.io/inferenceservice"].orValue("") ||
          object.metadata.?ownerReferences.orValue([]).exists(owner,
            owner.kind == "StatefulSet" && service == "StatefulSet " + request.namespace + "/" + owner.name ||
            owner.kind == "ReplicaSet" && "Deployment " + request.namespace + "/" + owner.name ==
              string(service) + "-" + variables.labels[?"pod-template-hash"].orValue("")))
    - name: terms
      expression: |-
        object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([])
    - name: isKeptElsewhere
      expression: |-
        object.spec.?nodeSelector.orValue({}).exists(key,
          key in variables.planned && object.spec.nodeSelector[key] != variables.planned[key]) ||
        size(variables.terms) > 0 && variables.terms.all(term, term.?matchExpressions.orValue([]).exists(rule,
          rule.key in variables.planned && (rule.operator == "DoesNotExist" ||
            rule.operator == "In" && !(variables.planned[rule.key] in rule.values) ||
            rule.operator == "NotIn" && variables.planned[rule.key] in rule.values)))
  validations:
    - expression: variables.hasClass || variables.isQueued || variables.isReplica || variables.isKeptElsewhere
      reason: Forbidden
      message: >-
        gpuplan plans these GPUs. Submit the work suspended, with the label gpuplan/queue and
        priorityClassName gpuplan-job, or keep it to nodes that are not planned.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuplan-planned-pools
spec:
  policyName: gpuplan-planned-pools
  validationActions: [Deny]
  {{- with $own.exemptNamespaces }}
  matchResources:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }}}
  {{- end }}
{{- end }}
