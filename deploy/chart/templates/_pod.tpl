{{/* The spec of a replica's pod. The Job that checks a new config starts from it too. */}}
{{- define "batchwire.pod" -}}
{{- $resources := deepCopy .Values.resources }}
{{- $security := deepCopy .Values.podSecurityContext }}
{{- if .Values.cache.storageClassName }}
{{- /* Only a claimed cache needs fsGroup, which changes the group of every file on a writable claim. */}}
{{- $security = merge $security (dict "fsGroup" ($security.runAsGroup | default 10001) "fsGroupChangePolicy" "OnRootMismatch") }}
{{- else }}
{{- $resources = merge $resources (dict "requests" (dict "ephemeral-storage" .Values.cache.volumeSize)) }}
{{- end }}
{{- $secrets := dict "tokens" .Values.auth.tokenSecret "tls" .Values.tls.secret "client-ca" .Values.tls.clientCASecret -}}
serviceAccountName: {{ include "batchwire.serviceAccount" . | quote }}
automountServiceAccountToken: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
securityContext:
  {{- toYaml $security | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "batchwire.selector" . | nindent 8 }}
{{- range $key, $value := pick .Values "nodeSelector" "tolerations" "affinity" }}
{{- with $value }}
{{ $key }}:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
containers:
  - name: batchwire
    image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    args:
      - serve
      - --config=/etc/batchwire/config/batchwire.toml
      - --watch-config
      - --listen=0.0.0.0:7420
      - --health-listen=0.0.0.0:7421
      - --metrics-listen=0.0.0.0:7422
      {{- if .Values.direct.enabled }}
      - --direct-listen=0.0.0.0:7423
      {{- end }}
      - --cache-dir=/var/cache/batchwire
      - --cache-size={{ .Values.cache.size }}
      - --spill-size={{ include "batchwire.spillSize" . }}
      - --log-format={{ .Values.logFormat }}
      {{- range .Values.allow }}
      - {{ printf "--allow=%s" . | quote }}
      {{- end }}
      {{- if and .Values.auth.tokenSecret .Values.auth.tokenKey }}
      - {{ printf "--token-file=/etc/batchwire/tokens/%s" .Values.auth.tokenKey | quote }}
      {{- end }}
      {{- if .Values.auth.allowUnauthenticated }}
      - --allow-unauthenticated
      {{- end }}
      {{- if .Values.tls.allowPlaintext }}
      - --allow-plaintext
      {{- end }}
      {{- if .Values.tls.secret }}
      - --tls-cert=/etc/batchwire/tls/tls.crt
      - --tls-key=/etc/batchwire/tls/tls.key
      {{- end }}
      {{- if .Values.tls.clientCASecret }}
      - --tls-client-ca=/etc/batchwire/client-ca/ca.crt
      {{- end }}
      {{- range .Values.extraArgs }}
      - {{ quote . }}
      {{- end }}
    {{- if or .Values.s3.region .Values.s3.endpoint .Values.env }}
    env:
      {{- with .Values.s3.region }}
      - {name: AWS_DEFAULT_REGION, value: {{ quote . }}}
      {{- end }}
      {{- with .Values.s3.endpoint }}
      {{- /* AWS_ENDPOINT_URL would send the calls that assume a role there too. */}}
      - {name: AWS_ENDPOINT_URL_S3, value: {{ quote . }}}
      {{- end }}
      {{- with .Values.env }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    {{- end }}
    {{- with .Values.s3.credentialsSecret }}
    envFrom:
      - secretRef: {name: {{ quote . }}}
    {{- end }}
    ports:
      - {name: grpc, containerPort: 7420}
      - {name: health, containerPort: 7421}
      - {name: metrics, containerPort: 7422}
      {{- if .Values.direct.enabled }}
      - {name: direct, containerPort: 7423}
      {{- end }}
    startupProbe:
      grpc: {port: 7421}
      periodSeconds: 1
      timeoutSeconds: 5
      failureThreshold: 120
    readinessProbe:
      grpc: {port: 7421}
      periodSeconds: 5
      timeoutSeconds: 5
    livenessProbe:
      grpc: {port: 7421}
      timeoutSeconds: 5
      failureThreshold: 6
    resources:
      {{- toYaml $resources | nindent 6 }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: cache, mountPath: /var/cache/batchwire}
      - {name: tmp, mountPath: /tmp}
      - {name: config, mountPath: /etc/batchwire/config, readOnly: true}
      {{- /* Whole folders: a subPath mount would never see a Secret or the config change. */}}
      {{- range $folder, $secret := $secrets }}
      {{- if $secret }}
      - {name: {{ $folder }}, mountPath: /etc/batchwire/{{ $folder }}, readOnly: true}
      {{- end }}
      {{- end }}
      {{- with .Values.volumeMounts }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
volumes:
  - name: cache
    {{- if .Values.cache.storageClassName }}
    ephemeral:
      volumeClaimTemplate:
        spec:
          accessModes: [ReadWriteOnce]
          storageClassName: {{ quote .Values.cache.storageClassName }}
          resources:
            requests: {storage: {{ .Values.cache.volumeSize }}}
    {{- else }}
    emptyDir: {sizeLimit: {{ .Values.cache.volumeSize }}}
    {{- end }}
  - name: tmp
    emptyDir: {}
  - name: config
    configMap: {name: {{ include "batchwire.name" . }}}
  {{- range $folder, $secret := $secrets }}
  {{- if $secret }}
  - name: {{ $folder }}
    secret:
      secretName: {{ quote $secret }}
      {{- if eq $folder "client-ca" }}
      {{- /* The same Secret may hold the authority's private key. */}}
      items: [{key: ca.crt, path: ca.crt}]
      {{- end }}
  {{- end }}
  {{- end }}
  {{- with .Values.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
