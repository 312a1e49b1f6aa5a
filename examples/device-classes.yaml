# The classes that claims name. An administrator applies them once: a node may not.
# A whole GPU, of any vendor.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.devwarden.local
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "devwarden.local" &&
          device.attributes["devwarden.local"].role == "gpu" &&
          device.attributes["devwarden.local"].profile == ""
---
# A MIG instance.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.devwarden.local
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "devwarden.local" &&
          device.attributes["devwarden.local"].role == "gpu" &&
          device.attributes["devwarden.local"].profile != ""
---
# A whole HCA.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hca.devwarden.local
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "devwarden.local" &&
          device.attributes["devwarden.local"].role == "hca" &&
          device.attributes["devwarden.local"].parent == ""
---
# A VF or SF of an HCA.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: vf.devwarden.local
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "devwarden.local" &&
          device.attributes["devwarden.local"].role == "hca" &&
          device.attributes["devwarden.local"].parent != ""
---
# An exclusive CPU, with its siblings if its pool is multiThreaded.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: cpu.devwarden.local
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "devwarden.local" &&
          device.attributes["devwarden.local"].role == "cpu"
