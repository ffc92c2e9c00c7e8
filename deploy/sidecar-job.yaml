# A training Job with Batchwire as a native sidecar (Kubernetes 1.29 or later).
# Change the lines marked "yours", then: kubectl apply -f deploy/sidecar-job.yaml
#
# The data port is on the pod's loopback, so only this pod can reach it. With no token the server answers only
# its own user and root, so keep one runAsUser for both containers. Batches travel through shared memory, which
# needs no volume. Under `hostNetwork: true` that loopback is the node's: see docs/deployment.md first.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: train
  # For S3 through a role, name it here. On EKS:
  # annotations:
  #   eks.amazonaws.com/role-arn: arn:aws:iam::ACCOUNT:role/ROLE
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: train
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}

      initContainers:
        - name: batchwire
          image: batchwire:0.2.0 # yours
          restartPolicy: Always # makes it a sidecar: it starts first, and ends when the trainer has
          args:
            - serve
            - --allow=s3://my-bucket/train # yours
            - --listen=127.0.0.1:7420
            - --health-listen=0.0.0.0:7421 # probes dial the pod's address
            - --metrics-listen=0.0.0.0:7422
            - --cache-dir=/var/cache/batchwire
            - --cache-size=8Gi
            - --spill-size=3600Mi
            - --log-format=json
          envFrom:
            # For S3 through keys: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and AWS_ENDPOINT_URL_S3 if needed.
            - secretRef: {name: batchwire-s3, optional: true}
          ports:
            - {name: health, containerPort: 7421}
            - {name: metrics, containerPort: 7422}
          startupProbe: # the trainer waits for this
            grpc: {port: 7421}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            grpc: {port: 7421}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: # the server sizes its threads and caches from the limits
            requests: {ephemeral-storage: 12Gi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/batchwire}
            - {name: tmp, mountPath: /tmp}

      containers:
        - name: trainer
          image: trainer:0.2.0 # yours, with the batchwire package installed
          command: [python, train.py] # yours
          env:
            - {name: BATCHWIRE_SERVER, value: "127.0.0.1:7420"}
          resources:
            limits: {nvidia.com/gpu: 1} # yours
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}

      volumes:
        - name: cache
          emptyDir: {sizeLimit: 12Gi} # more than --cache-size and --spill-size together
        - name: tmp
          emptyDir: {}
