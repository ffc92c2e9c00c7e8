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
{{- if not (or .Values.tls.secret .Values.tls.allowPlaintext) }}
{{- fail "Tokens and data would cross the network unencrypted. Set tls.secret, or else tls.allowPlaintext=true." }}
{{- end }}
{{- if ge (include "batchwire.mebibytes" .Values.cache.size | int64) (include "batchwire.mebibytes" .Values.cache.volumeSize | int64) }}
{{- fail "cache.volumeSize must be more than cache.size, to leave room for shuffle windows." }}
{{- end }}
{{- if and .Values.autoscaling.enabled (gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas)) }}
{{- fail "autoscaling.minReplicas must not be more than autoscaling.maxReplicas." }}
{{- end }}
{{- if semverCompare ">=3.17.0-0" .Capabilities.HelmVersion.Version }}
{{- include "batchwire.checkConfig" . }}
{{- end }}
{{- end }}

{{/* Running replicas would refuse a bad config and go on, so it would show only when a new pod could not start. */}}
{{- define "batchwire.checkConfig" -}}
{{- /* Through tpl, since an older Helm could not even parse a template that named fromToml. */}}
{{- $config := tpl "{{ fromToml .Values.config | toJson }}" . | fromJson }}
{{- with $config.Error }}
{{- fail (printf "config is not valid TOML: %s" .) }}
{{- end }}
{{- range $name, $table := $config.tokens }}
{{- if not (and (kindIs "map" $table) (kindIs "string" $table.file)) }}
{{- fail (printf "config: tokens.%s needs a file, such as /etc/batchwire/tokens/%s." $name $name) }}
{{- end }}
{{- if and (hasPrefix "/etc/batchwire/tokens/" $table.file) (not $.Values.auth.tokenSecret) }}
{{- fail (printf "config: the file of tokens.%s would not exist. Set auth.tokenSecret." $name) }}
{{- end }}
{{- range $dataset := $table.datasets }}
{{- $isArgument := contains (printf " %s=" $dataset) (join " " (prepend $.Values.extraArgs "")) }}
{{- if not (or $isArgument (hasKey (default dict $config.datasets) $dataset)) }}
{{- fail (printf "config: tokens.%s grants %q, but there is no such dataset." $name $dataset) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The lines of the config that a server reads only as it starts: top-level keys, other than grants. */}}
{{- define "batchwire.restartKeys" -}}
{{- $top := regexSplit `(?m)^[ \t]*\[` .Values.config 2 | first }}
{{- range regexFindAll `(?m)^[ \t]*["']?\w+["']?[ \t]*=.*` $top -1 }}
{{- if not (regexMatch `^\W*(allow|token_file|datasets|maps|tokens)\W` .) }}
{{- trim . }};
{{- end }}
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
