# The replicas of kubernetes.yaml, behind the Gateway API's inference extension. See docs/routing.md.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: my-7b
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: my-7b
  targetPorts:
  - number: 8000
  endpointPickerRef:
    name: my-7b-epp
    port:
      number: 9002
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: my-7b-pool
spec:
  parentRefs:
  - name: my-gateway
  rules:
  - backendRefs:
    - group: inference.networking.k8s.io
      kind: InferencePool
      name: my-7b
    timeouts:
      request: 0s
