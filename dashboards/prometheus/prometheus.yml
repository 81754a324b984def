global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: outrider  # the alerts name this job
    file_sd_configs:
      - files: [targets.yml]
