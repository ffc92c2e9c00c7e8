apiVersion: v1
kind: Service
metadata:
  {{- include "batchwire.metadata" . | nindent 2 }}
spec:
  # Headless: the name resolves to every ready replica, and clients spread their ranks over them.
  clusterIP: None
  selector:
    {{- include "batchwire.selector" . | nindent 4 }}
  ports:
    {{- /* A mesh goes by the name, and would try to read encrypted bytes as gRPC. */}}
    - {name: {{ if .Values.tls.secret }}tls-grpc{{ else }}grpc{{ end }}, port: 7420, targetPort: grpc}
    - {name: metrics, port: 7422, targetPort: metrics}
    {{- if .Values.direct.enabled }}
    - {name: direct, port: 7423, targetPort: direct}
    {{- end }}
