apiVersion: v2
name: batchwire
description: Serves shuffled training batches from numpy, parquet and RecordIO shards, on disk or S3.
type: application
version: 0.2.0
appVersion: 0.2.0
# gRPC probes are stable from here on.
kubeVersion: ">=1.27.0-0"
