{{- define "aliquot.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* The metadata of an object. Takes the root and a name, and leaves `labels` open for more. */}}
{{- define "aliquot.metadata" -}}
name: {{ index . 1 }}
labels:
  app.kubernetes.io/name: {{ index . 1 }}
  app.kubernetes.io/part-of: aliquot
  app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}

{{- define "aliquot.namespaced" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "aliquot.metadata" . }}
{{- end }}

{{/* What the pods have in common. Takes the root and the component's values. */}}
{{- define "aliquot.placement" -}}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
priorityClassName: {{ (last .).priorityClassName | quote }}
nodeSelector: {{ merge (dict) (last .).nodeSelector (dict "kubernetes.io/os" "linux") | toJson }}
tolerations: {{ toJson (last .).tolerations }}
{{- end }}

{{- define "aliquot.container" -}}
image: {{ include "aliquot.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "aliquot.restricted" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A service account with a cluster role of the same name. Takes the root and the name. */}}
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
