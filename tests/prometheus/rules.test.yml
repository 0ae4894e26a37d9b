rule_files: [../../packaging/prometheus/berth.rules.yml]

tests:
  - name: a sound appliance raises nothing, also where a plugin gives no size
    interval: 1m
    input_series:
      - { series: 'berth_build_info{instance="nas"}', values: 1x180 }
      - { series: 'berth_problems{instance="nas"}', values: 0x180 }
      - { series: 'berth_claims{instance="nas",state="mounted"}', values: 2x180 }
      - { series: 'berth_volume_used_bytes{instance="nas",volume="db"}', values: 80x180 }
      - { series: 'berth_volume_capacity_bytes{instance="nas",volume="db"}', values: 100x180 }
      - { series: 'berth_volume_used_bytes{instance="nas",volume="bucket"}', values: 80x180 }
      - { series: 'berth_volume_capacity_bytes{instance="nas",volume="bucket"}', values: 0x180 }
      - { series: 'berth_plugin_available_bytes{instance="nas",plugin="local"}', values: 1000x180 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 3h, exp_samples: [] }

  - name: each fault fires its alert
    interval: 1m
    input_series:
      - { series: 'berth_build_info{instance="gone"}', values: 1x150 }
      - { series: 'berth_problems{instance="nas"}', values: 1x180 }
      - { series: 'berth_claims{instance="nas",state="failed"}', values: 1x180 }
      - { series: 'berth_nodes{instance="nas",state="down"}', values: 1x180 }
      - { series: 'berth_plugin_ready{instance="nas",plugin="san"}', values: 0x180 }
      - { series: 'berth_volume_abnormal{instance="nas",volume="db"}', values: 1x180 }
      - { series: 'berth_volume_used_bytes{instance="nas",volume="db"}', values: 780+1x180 }
      - { series: 'berth_volume_capacity_bytes{instance="nas",volume="db"}', values: 1000x180 }
      - { series: 'berth_plugin_available_bytes{instance="nas",plugin="local"}', values: 1000-1x180 }
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 3h
        exp_samples: [{ labels: '{}', value: 9 }]
