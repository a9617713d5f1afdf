apiVersion: 1
providers:
  - name: occfm
    type: file
    options:
      path: /etc/occfm/dashboards
