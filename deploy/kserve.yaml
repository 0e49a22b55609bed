# For a cluster that has KServe: kubectl apply -f deploy/kserve.yaml, after putting in your image and your store.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: convserve
spec:
  annotations:
    prometheus.kserve.io/port: "8082"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - { name: convserve, version: "1", autoSelect: true, priority: 1 }
  protocolVersions: [v1, v2]
  containers:
    - name: kserve-container
      image: registry.example.com/convserve:0.2.0
      # KServe copies the store to /mnt/models, and its gateway decides who may call.
      args: [serve, --store=/mnt/models, --port=8080, --no-auth]
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
      resources:
        requests: { cpu: "1", memory: 256Mi }
        limits: { cpu: "1", memory: 2Gi }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: pets # KServe's clients take this for the model's name.
spec:
  predictor:
    model:
      modelFormat: { name: convserve }
      protocolVersion: v2
      storageUri: s3://your-bucket/model_store
