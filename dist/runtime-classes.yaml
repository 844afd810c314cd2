# A pod asks for a flavour with runtimeClassName. Each handler needs its manifest on the node; see docs/stage1.md.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: kvm
handler: kvm
overhead:
  podFixed:
    memory: 256Mi
    cpu: 100m
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: fly
handler: fly
