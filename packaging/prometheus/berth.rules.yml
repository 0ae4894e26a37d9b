# Alerts on the output of `berth metrics`. docs/health.md shows how to have it scraped.
groups:
  - name: berth
    rules:
      - alert: BerthSilent
        expr: berth_build_info offset 1h unless on (instance) berth_build_info
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The agent on {{ $labels.instance }} has stopped giving metrics.

      - alert: BerthClaimFailed
        expr: berth_claims{state="failed"} > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A consumer is without its volume. Run `berth status` on {{ $labels.instance }}.

      - alert: BerthVolumeAbnormal
        expr: berth_volume_abnormal == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Volume {{ $labels.volume }} is abnormal. Run `berth status` on {{ $labels.instance }}.

      - alert: BerthVolumeFull
        expr: berth_volume_used_bytes / (berth_volume_capacity_bytes > 0) >= 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Volume {{ $labels.volume }} is {{ $value | humanizePercentage }} full.

      - alert: BerthVolumeFillingUp
        expr: >-
          predict_linear(berth_volume_used_bytes[6h], 24 * 3600) > berth_volume_capacity_bytes
          and berth_volume_used_bytes / (berth_volume_capacity_bytes > 0) > 0.6
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: At this rate, volume {{ $labels.volume }} is full within a day.

      - alert: BerthPoolFillingUp
        expr: predict_linear(berth_plugin_available_bytes[6h], 24 * 3600) < 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: At this rate, plugin {{ $labels.plugin }} has no space left within a day.

      - alert: BerthPluginNotReady
        expr: berth_plugin_ready == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Plugin {{ $labels.plugin }} is not ready on {{ $labels.instance }}.

      - alert: BerthNodeDown
        expr: berth_nodes{state="down"} > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A node of the cluster is down. Run `berth node ls` on {{ $labels.instance }}.

      # Whatever the rules above miss.
      - alert: BerthProblems
        expr: berth_problems > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Something is stuck or degraded. `berth status` on {{ $labels.instance }} has the cure.
