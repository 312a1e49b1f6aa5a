# Two GPUs, each with the HCA under its own PCIe switch, and four CPUs on their NUMA node.
# It is for [dra] cpus = "single", the default. `devwarden claim` prints the template for any form.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-gpus
spec:
  spec:
    devices:
      requests:
        - {name: gpu0, exactly: {deviceClassName: gpu.devwarden.local}}
        - {name: hca0, exactly: {deviceClassName: hca.devwarden.local}}
        - {name: gpu1, exactly: {deviceClassName: gpu.devwarden.local}}
        - {name: hca1, exactly: {deviceClassName: hca.devwarden.local}}
        - {name: cpus, exactly: {deviceClassName: cpu.devwarden.local, count: 4}}
      constraints:
        # One constraint binds all its requests to one value, so each pair has its own.
        - {requests: [gpu0, hca0], matchAttribute: devwarden.local/pcieSwitch}
        - {requests: [gpu1, hca1], matchAttribute: devwarden.local/pcieSwitch}
        - {matchAttribute: resource.kubernetes.io/numaNode}
---
apiVersion: v1
kind: Pod
metadata:
  name: claim-demo
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: two-gpus}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "env; ls /dev/infiniband/* /dev/nvidia[0-9]*; echo ready; exec sleep 1d"]
      resources:
        claims:
          - name: devices
