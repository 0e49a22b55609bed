apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, autoscaler.yaml]
images: # put your own registry and tags here
  - { name: convserve, newName: registry.example.com/convserve, newTag: "0.2.0" }
  - { name: convserve-models, newName: registry.example.com/convserve-models, newTag: "1" }
