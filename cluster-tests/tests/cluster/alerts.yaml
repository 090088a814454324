# `promtool test rules` checks the text of the chart's alerts against these made-up series.
rule_files: [../../../chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: aliquot_container_missed_seconds_total{namespace="team", pod="server", node="a", card="0"}
        values: 0+18x10
      - series: aliquot_container_missed_seconds_total{namespace="team", pod="nearly", node="a", card="0"}
        values: 0+1x10
      - series: aliquot_container_missed_seconds_total{namespace="team", pod="crowded", node="a", card="1"}
        values: 0+6x10
      - series: aliquot_container_missed_seconds_total{namespace="team", pod="unlucky", node="b", card="0"}
        values: 0+3x10
      - series: aliquot_card_taker_ratio{node="a", card="0", kind="tenant", taker="lab/trainer/main"}
        values: 0.1x10
      - series: aliquot_card_taker_ratio{node="a", card="0", kind="unmanaged", taker="python"}
        values: 0.5x10
      - series: aliquot_card_taker_ratio{node="a", card="1", kind="overbooking", taker="overbooking"}
        values: 0.2x10
    alert_rule_test:
      - alertname: AliquotShortOfBooking
        eval_time: 10m
        exp_alerts:
          - exp_labels: {namespace: team, pod: server, node: a, card: "0", severity: warning}
            exp_annotations:
              summary: team/server misses 30% of its card's time, because of python (outside aliquot), lab/trainer/main.
              description: &description >-
                The container has work, but gets less than the cores that it booked.
                `aliquot top` in the node's agent shows who takes the time now, with PIDs.
          - exp_labels: {namespace: team, pod: crowded, node: a, card: "1", severity: warning}
            exp_annotations:
              summary: team/crowded misses 10% of its card's time, because of overbooking.
              description: *description
          - exp_labels: {namespace: team, pod: unlucky, node: b, card: "0", severity: warning}
            exp_annotations:
              summary: team/unlucky misses 5% of its card's time.
              description: *description
