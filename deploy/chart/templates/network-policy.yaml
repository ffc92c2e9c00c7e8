{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "batchwire.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "batchwire.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with no peers admits everyone, so it is left out. Probes come from the node, and need none. */}}
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - ports: [{port: 7420}{{ if $.Values.direct.enabled }}, {port: 7423}{{ end }}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with .Values.networkPolicy.monitoring }}
    - ports: [{port: 7422}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
