# Outsiders keep their address on every node, and their connections when the address moves.
apiVersion: v1
kind: Service
metadata:
  name: moving
  namespace: default
  annotations:
    weir/external-traffic: tunnel
    weir/algorithm: maglev
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.50
  ports:
    - name: http
      port: 80
status:
  loadBalancer:
    ingress:
      - ip: 203.0.113.50
        ipMode: VIP
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: moving-1
  namespace: default
  labels:
    kubernetes.io/service-name: moving
addressType: IPv4
ports:
  - name: http
    port: 8000
endpoints:
  - addresses: [10.244.2.10]
    nodeName: n2
