apiVersion: 1
providers:
  - name: joulefl
    type: file
    options:
      path: /etc/grafana/dashboards
