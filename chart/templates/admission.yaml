apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  annotations: {{ toJson .Values.webhook.configurationAnnotations }}
  {{- include "aliquot.metadata" (list . "aliquot-webhook") | nindent 2 }}
webhooks:
  # While the webhook is down, what these match is refused. No other request is sent to it.
  {{- include "aliquot.podWebhooks" (list . "") }}

  - name: updates.pods.aliquot.dev
    {{- include "aliquot.webhook" (list . "/mutate" "Fail") | nindent 4 }}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}]
    reinvocationPolicy: IfNeeded
    matchConditions:
      - name: changes-something-of-aliquots
        expression: >-
          {{- include "aliquot.keyChanged" "annotations" | nindent 10 }} ||
          {{- include "aliquot.keyChanged" "labels" | nindent 10 }} ||
          ({{ include "aliquot.hasKey" (list "oldObject.metadata.annotations" "^booking[.]aliquot[.]dev/record$") }} &&
            {{- include "aliquot.outline" "object" | nindent 12 }} != {{ include "aliquot.outline" "oldObject" }}) ||
          (has(object.spec.initContainers) && has(oldObject.spec.initContainers) &&
            object.spec.initContainers.exists(now, now.name == 'aliquot-install' &&
              oldObject.spec.initContainers.exists(was, was.name == now.name && was.image != now.image)))

  - name: ephemeral.pods.aliquot.dev
    {{- include "aliquot.webhook" (list . "/mutate" "Fail") | nindent 4 }}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}]
    reinvocationPolicy: IfNeeded
    matchConditions:
      - name: has-a-share
        expression: >-
          {{- include "aliquot.hasKey" (list "oldObject.metadata.annotations" "^policy[.]aliquot[.]dev/") | nindent 10 }}
---
# Configurations are called in the order of their names, and one that a pod did not match is not called again.
# This one sees the shares that other webhooks add, as Kubeflow's PodDefaults and policy engines do.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  annotations: {{ toJson .Values.webhook.configurationAnnotations }}
  {{- include "aliquot.metadata" (list . "zz-aliquot-webhook") | nindent 2 }}
webhooks:
  {{- include "aliquot.podWebhooks" (list . "late.") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  annotations: {{ toJson .Values.webhook.configurationAnnotations }}
  {{- include "aliquot.metadata" (list . "aliquot-webhook") | nindent 2 }}
webhooks:
  # These only give early word of what pods would be told, so they are skipped while the webhook is down.
  - name: namespaces.aliquot.dev
    {{- include "aliquot.webhook" (list . "/validate" "Ignore") | nindent 4 }}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [namespaces]}]
    matchConditions:
      - name: sets-something-of-aliquots
        expression: >-
          (has(object.metadata.labels) && 'aliquot.dev/enforce' in object.metadata.labels &&
            !(object.metadata.labels['aliquot.dev/enforce'] in ['true', 'false'])) ||
          (oldObject == null ? {{ include "aliquot.hasKey" (list "object.metadata.annotations" "^aliquot[.]dev/") }} :
          {{- include "aliquot.keyChanged" "annotations" | nindent 10 }})

  {{- range list
    (list "apps" "apps" "[deployments, statefulsets, daemonsets]" "object.spec.template")
    (list "jobs" "batch" "[jobs]" "object.spec.template")
    (list "cronjobs" "batch" "[cronjobs]" "object.spec.jobTemplate.spec.template") }}

  - name: {{ first . }}.workloads.aliquot.dev
    {{- include "aliquot.webhook" (list $ "/validate" "Ignore") | nindent 4 }}
    rules: [{apiGroups: [{{ index . 1 }}], apiVersions: [v1], operations: [CREATE, UPDATE], resources: {{ index . 2 }}}]
    matchConditions:
      - name: asks-for-a-share
        expression: >-
          {{- include "aliquot.hasKey" (list "object.metadata.annotations" "^aliquot[.]dev/") | nindent 10 }} ||
          {{- include "aliquot.asksForShare" (list $ (last .)) | nindent 10 }}
          {{- if $.Values.compatibility.enabled }} ||
          {{- include "aliquot.asksHami" (list $ (last .)) | nindent 10 }}
          {{- end }}
  {{- end }}

  {{- if eq .Values.mode "dra" }}
  {{- range list (list "resourceclaims" "object.spec") (list "resourceclaimtemplates" "object.spec.spec") }}

  - name: {{ first . }}.aliquot.dev
    {{- include "aliquot.webhook" (list $ "/validate" "Fail") | nindent 4 }}
    rules: [{apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [{{ first . }}]}]
    matchConditions:
      - name: is-not-from-aliquot-or-the-claim-controller
        expression: >-
          !(request.userInfo.username in [
            'system:serviceaccount:{{ $.Release.Namespace }}:aliquot-webhook',
            'system:serviceaccount:kube-system:resource-claim-controller',
            'system:kube-controller-manager'])
      - name: wants-aliquots-cards-or-names
        expression: >-
          (has(object.metadata.name) && object.metadata.name.startsWith('aliquot-share-')) ||
          (has({{ last . }}.devices) && has({{ last . }}.devices.requests) && {{ last . }}.devices.requests.exists(r,
            (has(r.exactly) && r.exactly.deviceClassName == 'aliquot.dev') ||
            (has(r.firstAvailable) && r.firstAvailable.exists(way, way.deviceClassName == 'aliquot.dev'))))
  {{- end }}
  {{- end }}
