{{/*
Writes the mutating webhooks for new pods. The arguments are the chart's root and a prefix for their names.
With a prefix that is not empty, the webhooks match only pods that have not been given a share yet.
*/}}
{{- define "aliquot.podWebhooks" }}
{{- $prefix := last . }}
{{- $create := `[{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]` }}
{{- $isNew := "" }}
{{- if $prefix }}
{{- $booked := include "aliquot.hasKey" (list "object.metadata.annotations" "^booking[.]aliquot[.]dev/record$") }}
{{- $isNew = list (dict "name" "has-no-share-yet" "expression" (print "!" $booked)) | toYaml | nindent 6 }}
{{- end }}
{{- with first . }}
  - name: {{ $prefix }}pods.aliquot.dev
    {{- include "aliquot.webhook" (list . "/mutate" "Fail") | nindent 4 }}
    rules: {{ $create }}
    # A later webhook may add a container that asks for a card, or an init container ahead of aliquot's.
    reinvocationPolicy: IfNeeded
    matchConditions:
      {{- $isNew }}
      - name: asks-for-a-share
        expression: >-
          {{- include "aliquot.asksForShare" (list . "object") | nindent 10 }}
          {{- if eq .Values.mode "dra" }} ||
          (has(object.spec.resourceClaims) && object.spec.resourceClaims.exists(claim,
            (has(claim.resourceClaimTemplateName) && claim.resourceClaimTemplateName.startsWith('aliquot-share-')) ||
            (has(claim.resourceClaimName) &&
              claim.resourceClaimName.matches('.-aliquot(-(s(h(a(r(e-?)?)?)?)?)?)?[a-z0-9]{5}$'))))
          {{- end }}

  - name: {{ $prefix }}enforced.pods.aliquot.dev
    {{- include "aliquot.webhook" (list . "/mutate" "Fail") | nindent 4 }}
    rules: {{ $create }}
    reinvocationPolicy: IfNeeded
    namespaceSelector:
      matchLabels: {aliquot.dev/enforce: "true"}
    matchConditions:
      {{- $isNew }}
      - name: asks-for-a-card
        expression: >-
          {{- $isCard := printf "name == %q || name.matches('^nvidia[.]com/(gpu[.]|mig-)')" .Values.cardResource }}
          {{- include "aliquot.hasLimit" (list "object" $isCard) | nindent 10 }}

  {{- if .Values.compatibility.enabled }}

  - name: {{ $prefix }}hami.pods.aliquot.dev
    {{- include "aliquot.webhook" (list . "/mutate" "Fail") | nindent 4 }}
    rules: {{ $create }}
    reinvocationPolicy: IfNeeded
    {{- range list "namespaceSelector" "objectSelector" }}
    {{ . }}:
      matchExpressions: [{key: hami.io/webhook, operator: NotIn, values: [ignore]}]
    {{- end }}
    matchConditions:
      {{- $isNew }}
      - name: asks-hami
        expression: >-
          {{- include "aliquot.asksHami" (list . "object") | nindent 10 }}
  {{- end }}
{{- end }}
{{- end }}
