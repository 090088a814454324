{{/* Writes the image's name with its tag. The argument is the chart's root. */}}
{{- define "aliquot.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/*
Writes an object's metadata. The arguments are the chart's root and the object's name.
The labels come last, so that the caller can append more.
*/}}
{{- define "aliquot.metadata" -}}
name: {{ index . 1 }}
labels:
  app.kubernetes.io/name: {{ index . 1 }}
  app.kubernetes.io/part-of: aliquot
  app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}

{{/* Does the same as aliquot.metadata, for an object in the release's namespace. */}}
{{- define "aliquot.namespaced" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "aliquot.metadata" . }}
{{- end }}

{{/* Writes a pod's pull secrets and scheduling fields. The arguments are the chart's root and the component's values. */}}
{{- define "aliquot.podSettings" -}}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
priorityClassName: {{ (last .).priorityClassName | quote }}
nodeSelector: {{ merge (dict) (last .).nodeSelector (dict "kubernetes.io/os" "linux") | toJson }}
tolerations: {{ toJson (last .).tolerations }}
{{- end }}

{{/* Writes the fields that every container has. The argument is the chart's root. */}}
{{- define "aliquot.container" -}}
image: {{ include "aliquot.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* Writes the security context of a container that needs no privileges. */}}
{{- define "aliquot.restricted" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Writes a ServiceAccount, bound to the ClusterRole of the same name. The arguments are the chart's root and that name. */}}
{{- define "aliquot.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "aliquot.namespaced" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "aliquot.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ last . }}}
subjects:
  - {kind: ServiceAccount, name: {{ last . }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}
