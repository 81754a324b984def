apiVersion: 1
datasources:
  - name: Outrider Prometheus
    uid: outrider-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    jsonData:
      timeInterval: 15s  # the scrape interval, from which Grafana works out the window of each rate
