{{- define "batchwire.name" -}}
{{- ternary .Release.Name (printf "%s-batchwire" .Release.Name) (contains "batchwire" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "batchwire.selector" -}}
app.kubernetes.io/name: batchwire
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "batchwire.labels" -}}
{{ include "batchwire.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "batchwire.metadata" -}}
name: {{ include "batchwire.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "batchwire.labels" . | nindent 2 }}
{{- end }}

{{- define "batchwire.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (ternary (include "batchwire.name" .) "default" .Values.serviceAccount.create) -}}
{{- end }}

{{/* Mistakes that would otherwise show only as a pod that keeps restarting, or is evicted. */}}
{{- define "batchwire.check" -}}
{{- if not .Values.image.repository }}
{{- fail "Set image.repository to the image that you built from the Dockerfile." }}
{{- end }}
{{- if not (or .Values.allow .Values.config .Values.extraArgs) }}
{{- fail "There is nothing to serve. Set allow, or name datasets in config." }}
{{- end }}
{{- if not (or .Values.auth.tokenSecret .Values.tls.clientCASecret .Values.auth.allowUnauthenticated) }}
{{- fail "Anyone who can connect could read the data. Set auth.tokenSecret or tls.clientCASecret, or else auth.allowUnauthenticated=true." }}
{{- end }}
{{- if and .Values.auth.tokenSecret (not .Values.auth.tokenKey) (not (contains "tokens" .Values.config)) }}
{{- fail "No token would be read. Set auth.tokenKey, or add [tokens.NAME] tables to config." }}
{{- end }}
{{- if and .Values.tls.clientCASecret (not .Values.tls.secret) }}
{{- fail "tls.clientCASecret needs tls.secret too." }}
{{- end }}
{{- if and .Values.direct.enabled .Values.tls.secret }}
{{- fail "The direct transport is not encrypted, so direct.enabled cannot go with tls.secret. Leave one of them out." }}
{{- end }}
{{- if ge (include "batchwire.mebibytes" .Values.cache.size | int64) (include "batchwire.mebibytes" .Values.cache.volumeSize | int64) }}
{{- fail "cache.volumeSize must be more than cache.size, to leave room for shuffle windows." }}
{{- end }}
{{- end }}

{{/* A pod that overfills its volume is evicted. A tenth of what the cache leaves is kept for the filesystem. */}}
{{- define "batchwire.spillSize" -}}
{{- $rest := sub (include "batchwire.mebibytes" .Values.cache.volumeSize | int64) (include "batchwire.mebibytes" .Values.cache.size | int64) -}}
{{- sub $rest (div $rest 10) }}Mi
{{- end }}

{{- define "batchwire.mebibytes" -}}
{{- mul (regexFind "[0-9]+" . | int64) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .)) -}}
{{- end }}
