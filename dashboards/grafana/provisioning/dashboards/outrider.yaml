apiVersion: 1
providers:
  - name: outrider
    folder: Outrider
    type: file
    options:
      path: $OUTRIDER_DASHBOARDS
