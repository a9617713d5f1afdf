global:
  scrape_interval: 5s
  evaluation_interval: 15s

# Relative to this file, in the checkout and in the container alike.
rule_files:
  - ../prometheus/alerts.yml

scrape_configs:
  - job_name: occfm
    # One address for each replica, so `--scale worker=2` needs no change here.
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9464
        refresh_interval: 5s
  - job_name: occfm-serve
    static_configs:
      - targets: ["serve:8501"]
