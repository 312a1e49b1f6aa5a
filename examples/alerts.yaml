# Prometheus alert rules for devwarden's metrics.
groups:
  - name: devwarden
    rules:
      - alert: DevwardenDeviceUnhealthy
        expr: devwarden_device_healthy == 0 unless devwarden_device_drained == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.resource }} on {{ $labels.instance }} is Unhealthy"
          description: "`devwarden status {{ $labels.device }}` gives the reason."
      - alert: DevwardenDeviceFlapping
        expr: increase(devwarden_device_transitions_total[30m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} keeps failing and recovering"
      - alert: DevwardenLinkErrors
        expr: increase(devwarden_port_errors_total{counter!="symbol_error"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.counter }} is rising on {{ $labels.device }} of {{ $labels.instance }}"
      - alert: DevwardenResourceNotRegistered
        expr: devwarden_resource_registered == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The kubelet on {{ $labels.instance }} does not see {{ $labels.resource }}"
      - alert: DevwardenWorkerHanging
        expr: increase(devwarden_worker_hangs_total[15m]) > 1
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} on {{ $labels.instance }} keeps hanging in its driver"
      - alert: DevwardenProblems
        expr: devwarden_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "`devwarden status` on {{ $labels.instance }} shows problems"
      - alert: DevwardenConfigRefused
        expr: devwarden_config_refused == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on its last good config; `devwarden check` says why"
