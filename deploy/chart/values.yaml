image:
  # Required: the image that you built from the Dockerfile.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Prefixes under which clients may open any path, such as s3://my-bucket/train.
allow: []

# The server's config file, as TOML text: named datasets, maps and tokens. The replicas reload changed
# datasets, maps and grants in place. Any other change restarts them.
# Give it here, or with --set-file config=batchwire.toml. It goes into a ConfigMap, so put no secret in it.
config: ""

# Runs `batchwire serve --check` on the new config in a Job, and stops an upgrade if that fails.
checkBeforeUpgrade: false

# Choose at least one of auth.tokenSecret, tls.clientCASecret and auth.allowUnauthenticated.
auth:
  # A Secret of yours. Each of its keys becomes a file in /etc/batchwire/tokens.
  tokenSecret: ""
  # The key whose token may read everything. Set it to "" if the config's [tokens.NAME] are the only ones.
  tokenKey: token
  allowUnauthenticated: false

tls:
  # A Secret with tls.crt and tls.key. The certificate must be for the name that clients dial.
  secret: ""
  # A Secret with ca.crt. Clients must then show a certificate that it signed.
  clientCASecret: ""
  # Without a secret, set this to accept that tokens and data cross the network unencrypted.
  allowPlaintext: false

# Offers the direct transport on port 7423, which costs trainers and replicas far less CPU than gRPC.
# It is not encrypted, so it needs tls.allowPlaintext, and cannot go with tls.secret.
direct:
  enabled: false

s3:
  region: ""
  # For an S3 server other than AWS.
  endpoint: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it out to use the service account's role.
  credentialsSecret: ""

serviceAccount:
  create: true
  # Default: the release's full name.
  name: ""
  # For S3 through a role. On EKS: {eks.amazonaws.com/role-arn: "arn:aws:iam::ACCOUNT:role/ROLE"}
  annotations: {}

# Each replica's own disk, for ranges from stores and for shuffle windows that do not fit memory.
cache:
  # What ranges from stores may take. Windows get nine tenths of the rest of the volume.
  size: 8Gi
  volumeSize: 12Gi
  # Default: the node's disk. With a class, each pod claims a volume that ends with it.
  storageClassName: ""

# The server sizes its threads from the CPU limit, and its caches from the memory limit.
resources:
  requests: {cpu: 4, memory: 8Gi}
  limits: {cpu: 4, memory: 8Gi}

# Ignored under autoscaling.
replicas: 2

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCPUPercent: 70

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Who may connect, as NetworkPolicy peers. An empty list means no one.
networkPolicy:
  enabled: true
  # To the data ports. Default: this namespace.
  clients:
    - podSelector: {}
  # To the metrics port.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

logFormat: json
# More arguments for `batchwire serve`, such as --max-streams=512.
extraArgs: []

# These go into the pod as they are. Mark a claim that holds data `readOnly: true`.
env: []
volumes: []
volumeMounts: []
priorityClassName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
