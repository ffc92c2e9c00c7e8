{{- include "batchwire.check" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "batchwire.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    # A draining replica's streams always have somewhere to go.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "batchwire.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "batchwire.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/config" (include "batchwire.restartKeys" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "batchwire.pod" . | nindent 6 }}
