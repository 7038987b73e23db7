global:
  scrape_interval: 1s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: joulefl
    static_configs:
      - targets: ["server:9100"]
