{{/*
CEL for the webhooks' match conditions. They decide which requests depend on the webhook at all.
Kubernetes 1.28 has no optional fields in CEL, hence `has` everywhere.
*/}}

{{/* Whether a map has a key that matches. Takes the map's path and a regular expression. */}}
{{- define "aliquot.hasKey" -}}
(has({{ first . }}) && {{ first . }}.exists(key, key.matches({{ last . | toJson }})))
{{- end }}

{{/* Whether a container has a limit whose name passes a test. Takes the path of a pod and the test. */}}
{{- define "aliquot.hasLimit" -}}
{{- $spec := printf "%s.spec" (first .) -}}
({{ $spec }}.containers + (has({{ $spec }}.initContainers) ? {{ $spec }}.initContainers : [])).exists(c,
  has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(name, {{ last . }}))
{{- end }}

{{- define "aliquot.keys" -}}
(?i)^aliquot([.]dev/|.*/(memory|cores)$)|^(policy|booking|installer)[.]aliquot[.]dev/
{{- end }}

{{/* Takes the root and the path of a pod. */}}
{{- define "aliquot.asksForShare" -}}
{{- $pod := last . -}}
{{ include "aliquot.hasKey" (list (printf "%s.metadata.annotations" $pod) (include "aliquot.keys" .)) }} ||
{{ include "aliquot.hasKey" (list (printf "%s.metadata.labels" $pod) "^(booking[.])?aliquot[.]dev/") }} ||
{{ include "aliquot.hasLimit" (list $pod "name.startsWith('aliquot.dev/')") }}
{{- if (first .).Values.compatibility.enabled }} ||
{{ include "aliquot.hasKey" (list (printf "%s.metadata.annotations" $pod) "^gpu-(fraction|memory)$") }} ||
{{ include "aliquot.hasLimit" (list $pod "name.startsWith('volcano.sh/vgpu-')") }}
{{- end }}
{{- end }}

{{- define "aliquot.asksHami" -}}
{{- with (first .).Values.compatibility.hami -}}
{{- $names := list .count .memory .memoryPercentage .cores .priority -}}
{{ include "aliquot.hasLimit" (list (last $) (printf "name in %s" (toJson $names))) }}
{{- end }}
{{- end }}

{{/* Whether one of aliquot's keys differs between the old object and the new. Takes annotations or labels. */}}
{{- define "aliquot.keyChanged" -}}
[[object.metadata, oldObject.metadata], [oldObject.metadata, object.metadata]].exists(m,
  has(m[0].{{ . }}) && m[0].{{ . }}.exists(key, key.matches('(?i)^([a-z]+[.])?aliquot[.]dev/') &&
    !(has(m[1].{{ . }}) && key in m[1].{{ . }} && m[0].{{ . }}[key] == m[1].{{ . }}[key])))
{{- end }}

{{/* What changes when a pod's manifest is applied again: its scheduler, and each container's count of limits. */}}
{{- define "aliquot.outline" -}}
[dyn({{ . }}.spec.schedulerName)] + ({{ . }}.spec.containers + (has({{ . }}.spec.initContainers) ? {{ . }}.spec.initContainers : [])).map(c, dyn(has(c.resources) && has(c.resources.limits) ? size(c.resources.limits) : 0))
{{- end }}

{{/* What every webhook has. Takes the root, a path and a failure policy. */}}
{{- define "aliquot.webhook" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
clientConfig:
  service: {namespace: {{ $root.Release.Namespace | quote }}, name: aliquot-webhook, path: {{ index . 1 }}}
  {{- with $root.Values.webhook.certificate.caBundle }}
  caBundle: {{ b64enc . }}
  {{- end }}
failurePolicy: {{ last . }}
sideEffects: NoneOnDryRun
timeoutSeconds: {{ $root.Values.webhook.timeoutSeconds }}
{{- end }}
