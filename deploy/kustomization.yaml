# Generated from deploy/chart by `cargo xtask manifests`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - weir.yaml
images:
  - name: localhost/weir
    newTag: 0.2.0
