# Times here are on the wall clock. alerts.test.yml tests each rule.
groups:
  - name: joulefl
    rules:
      # A queue that swings around a level is doing its job. This one's low is above its earlier high.
      - alert: QueueGrowing
        expr: |
          min_over_time(joulefl_queue_backlog[30s]) > max_over_time(joulefl_queue_backlog[1m] offset 1m)
          and on (job, instance) joulefl_run_finished == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.queue }} queue keeps growing: its target may be out of reach."

      # A device that the policy leaves out is not silent.
      - alert: DeviceSilent
        expr: |
          (
            joulefl_device_connected == 0
            or
            increase(joulefl_device_rounds_total[2m]) > 0 unless increase(joulefl_device_gradients_total[2m]) > 0
          )
          and on (job, instance) joulefl_run_finished == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} is not connected, or delivers no gradient when it is chosen."

      # last_over_time makes it fire for a dead server too.
      - alert: RunStalled
        expr: |
          time() - last_over_time(joulefl_last_progress_timestamp_seconds[1d]) > 120
          and last_over_time(joulefl_run_finished[1d]) == 0
        labels:
          severity: critical
        annotations:
          summary: The run is unfinished, and no round has ended for two minutes.

      # A battery of unknown size has a ratio only once it is empty.
      - alert: BatteryFlat
        expr: joulefl_device_charge_ratio <= 0.05 and on (job, instance) joulefl_run_finished == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The battery of {{ $labels.device }} is at 5% or less."

      # Some gauges give only joules, and some only a ratio.
      - alert: BatteryRunningOut
        expr: |
          (
            predict_linear(joulefl_device_charge_ratio[30m], 3600) <= 0
            or
            predict_linear(joulefl_device_charge_joules[30m], 3600) <= 0
          )
          and on (job, instance) joulefl_run_finished == 0
          unless joulefl_device_charge_ratio <= 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "At this rate, the battery of {{ $labels.device }} will be flat within an hour."

      - alert: DeviceFaulty
        expr: joulefl_device_suspect == 1 and on (job, instance) joulefl_run_finished == 0
        labels:
          severity: warning
        annotations:
          summary: "The replies of {{ $labels.device }} keep being unlike the others'. Check its sensor and its data."
