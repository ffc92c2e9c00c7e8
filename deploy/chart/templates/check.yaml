{{- if .Values.checkBeforeUpgrade -}}
{{- $name := printf "%s-check" (include "batchwire.name" . | trunc 57 | trimSuffix "-") }}
{{- $hook := dict "helm.sh/hook" "pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $pod := omit (include "batchwire.pod" . | fromYaml) "topologySpreadConstraints" }}
{{- $server := omit (first $pod.containers) "ports" "startupProbe" "readinessProbe" "livenessProbe" }}
{{- $_ := set $server "args" (append $server.args "--check") }}
{{- $_ = set $server "resources" .Values.resources }}
{{- $own := dict "config" (dict "configMap" (dict "name" $name)) "cache" (dict "emptyDir" dict) }}
{{- $volumes := list }}
{{- range $pod.volumes }}
{{- $volumes = append $volumes (hasKey $own .name | ternary (merge (pick . "name") (get $own .name | default dict)) .) }}
{{- end }}
{{- $pod = merge (dict "restartPolicy" "Never" "containers" (list $server) "volumes" $volumes) $pod -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    {{- merge (dict "helm.sh/hook-weight" "-1") $hook | toYaml | nindent 4 }}
data:
  {{- dict "batchwire.toml" .Values.config | toYaml | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
spec:
  backoffLimit: 0
  template:
    {{- /* It has none of the replicas' own labels, so the Service never sends a client to it. */}}
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/name" "batchwire-check") .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- toYaml $pod | nindent 6 }}
{{- end }}
