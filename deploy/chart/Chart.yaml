apiVersion: v2
name: batchwire
description: Serves shuffled training batches from shards on a disk or in an object store.
type: application
version: 0.2.0
appVersion: 0.2.0
# gRPC probes are stable from here on.
kubeVersion: ">=1.27.0-0"
