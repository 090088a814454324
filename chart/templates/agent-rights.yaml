{{- include "aliquot.account" (list . "aliquot-agent") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "aliquot.metadata" (list . "aliquot-agent") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if eq .Values.mode "dra" }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  {{- end }}
  {{- if .Values.watchdog.evict }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
