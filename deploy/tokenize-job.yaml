# Tokenizes a dataset on many pods at once. Each takes its share of the shards.
# Change the lines marked "yours", then: kubectl apply -f deploy/tokenize-job.yaml
#
# A shard's output appears whole or not at all, and one that is there is skipped. So a pod that is evicted
# loses only the shard that it was on, and the Job can be run again to finish what is left.
apiVersion: batch/v1
kind: Job
metadata:
  name: tokenize
spec:
  completionMode: Indexed
  completions: 8 # yours, and the same as --world-size
  parallelism: 8 # yours
  backoffLimit: 16
  podFailurePolicy: # being evicted is not a failure
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}

      containers:
        - name: batchwire
          image: batchwire:0.2.0 # yours
          args:
            - tokenize
            - s3://my-bucket/text # yours
            - --tokenizer=/data/tokenizer.json # yours: a tokenizer_config.json beside it is read too
            - -o
            - /data/tokens # yours
            - --rank=$(RANK)
            - --world-size=8 # yours, and the same as completions
          env:
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: HF_HOME, value: /tmp/huggingface} # for a tokenizer that is given by its Hub name
          envFrom:
            # For S3 through keys: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and AWS_ENDPOINT_URL_S3 if needed.
            - secretRef: {name: batchwire-s3, optional: true}
          resources:
            limits: {cpu: "8", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}

      volumes:
        - name: data
          persistentVolumeClaim: {claimName: tokens} # yours: ReadWriteMany, and writable by user 10001
        - name: tmp
          emptyDir: {}
