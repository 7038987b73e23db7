# promtool test rules deploy/prometheus/alerts.test.yml
rule_files:
  - alerts.yml
evaluation_interval: 10s

tests:
  - name: only the queue that keeps growing alerts
    interval: 10s
    input_series:
      - { series: joulefl_run_finished, values: 0x60 }
      - { series: 'joulefl_queue_backlog{queue="latency"}', values: 0+1x60 }
      - { series: 'joulefl_queue_backlog{queue="level"}', values: 50x60 }
      - { series: 'joulefl_queue_backlog{queue="settles"}', values: 0+5x6 30x54 }
      - { series: 'joulefl_queue_backlog{queue="swings"}', values: 0+1x9 0+1x9 0+1x9 0+1x9 0+1x9 0+1x9 }
    alert_rule_test:
      - { eval_time: 2m, alertname: QueueGrowing, exp_alerts: [] }
      - eval_time: 4m
        alertname: QueueGrowing
        exp_alerts: &growing
          - exp_labels: { queue: latency, severity: warning }
            exp_annotations:
              summary: "The latency queue keeps growing: its target may be out of reach."
      - { eval_time: 9m, alertname: QueueGrowing, exp_alerts: *growing }

  - name: a device that is gone or mute alerts, and one that works or is left out does not
    interval: 10s
    input_series:
      - { series: joulefl_run_finished, values: 0x40 1x20 }
      - { series: 'joulefl_device_connected{device="gone"}', values: 1x6 0x54 }
      - { series: 'joulefl_device_connected{device="rejoins"}', values: 1x20 0x2 1x38 }
      - { series: 'joulefl_device_rounds_total{device="mute"}', values: 0+1x60 }
      - { series: 'joulefl_device_gradients_total{device="mute"}', values: 0+1x3 3x57 }
      - { series: 'joulefl_device_rounds_total{device="works"}', values: 0+2x60 }
      - { series: 'joulefl_device_gradients_total{device="works"}', values: 0+1x60 }
      - { series: 'joulefl_device_rounds_total{device="left-out"}', values: 5x60 }
      - { series: 'joulefl_device_gradients_total{device="left-out"}', values: 5x60 }
    alert_rule_test:
      - { eval_time: 90s, alertname: DeviceSilent, exp_alerts: [] }
      - eval_time: 230s
        alertname: DeviceSilent
        exp_alerts:
          - exp_labels: { device: gone, severity: warning }
            exp_annotations:
              summary: gone is not connected, or delivers no gradient when it is chosen.
          - exp_labels: { device: mute, severity: warning }
            exp_annotations:
              summary: mute is not connected, or delivers no gradient when it is chosen.
      - { eval_time: 8m, alertname: DeviceSilent, exp_alerts: [] }

  - name: a run that hangs or dies alerts, and one that goes on or has finished does not
    interval: 10s
    input_series:
      - { series: 'joulefl_last_progress_timestamp_seconds{instance="runs"}', values: 0+10x90 }
      - { series: 'joulefl_run_finished{instance="runs"}', values: 0x90 }
      - { series: 'joulefl_last_progress_timestamp_seconds{instance="hangs"}', values: 0+10x6 60x84 }
      - { series: 'joulefl_run_finished{instance="hangs"}', values: 0x90 }
      - { series: 'joulefl_last_progress_timestamp_seconds{instance="dies"}', values: 0+10x6 stale }
      - { series: 'joulefl_run_finished{instance="dies"}', values: 0x6 stale }
      - { series: 'joulefl_last_progress_timestamp_seconds{instance="ends"}', values: 0+10x6 stale }
      - { series: 'joulefl_run_finished{instance="ends"}', values: 0x5 1 stale }
    alert_rule_test:
      - { eval_time: 170s, alertname: RunStalled, exp_alerts: [] }
      - eval_time: 14m
        alertname: RunStalled
        exp_alerts:
          - exp_labels: { instance: hangs, severity: critical }
            exp_annotations: &stalled
              summary: The run is unfinished, and no round has ended for two minutes.
          - exp_labels: { instance: dies, severity: critical }
            exp_annotations: *stalled

  - name: a battery alerts before it is flat and then as flat, and one that lasts or recharges does not
    interval: 1m
    input_series:
      - { series: joulefl_run_finished, values: 0x110 1x10 }
      - { series: 'joulefl_device_charge_ratio{device="drains"}', values: 1-0.01x99 0x20 }
      - { series: 'joulefl_device_charge_joules{device="drains"}', values: 100-1x99 0x20 }
      - { series: 'joulefl_device_charge_joules{device="size-unknown"}', values: 200-1x120 }
      - { series: 'joulefl_device_charge_joules{device="small"}', values: 90-1x59 500x60 }
      - { series: 'joulefl_device_charge_ratio{device="lasts"}', values: 0.9-0.001x120 }
      - { series: 'joulefl_device_charge_ratio{device="recharges"}', values: 0.1+0.005x120 }
    alert_rule_test:
      - { eval_time: 25m, alertname: BatteryRunningOut, exp_alerts: [] }
      - eval_time: 50m
        alertname: BatteryRunningOut
        exp_alerts:
          - exp_labels: { device: drains, severity: warning }
            exp_annotations:
              summary: At this rate, the battery of drains will be flat within an hour.
          - exp_labels: { device: small, severity: warning }
            exp_annotations:
              summary: At this rate, the battery of small will be flat within an hour.
      - { eval_time: 50m, alertname: BatteryFlat, exp_alerts: [] }
      - { eval_time: 100m, alertname: BatteryRunningOut, exp_alerts: [] }
      - eval_time: 100m
        alertname: BatteryFlat
        exp_alerts:
          - exp_labels: { device: drains, severity: critical }
            exp_annotations:
              summary: The battery of drains is at 5% or less.
      - { eval_time: 115m, alertname: BatteryFlat, exp_alerts: [] }

  - name: a device alerts for as long as it is named as faulty
    interval: 10s
    input_series:
      - { series: joulefl_run_finished, values: 0x30 }
      - { series: 'joulefl_device_suspect{device="glitches"}', values: _x6 1x6 stale }
    alert_rule_test:
      - { eval_time: 30s, alertname: DeviceFaulty, exp_alerts: [] }
      - eval_time: 90s
        alertname: DeviceFaulty
        exp_alerts:
          - exp_labels: { device: glitches, severity: warning }
            exp_annotations:
              summary: The replies of glitches keep being unlike the others'. Check its sensor and its data.
      - { eval_time: 3m, alertname: DeviceFaulty, exp_alerts: [] }
