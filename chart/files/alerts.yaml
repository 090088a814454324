# These are the Prometheus alerts that the chart installs with monitoring.prometheusRule.enabled.
groups:
  - name: aliquot
    rules:
      - alert: AliquotShareNotEnforced
        expr: aliquot_container_violation == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is not being held to its share of a card ({{ $labels.kind }})."
          description: Other pods on the card may run short of memory or time. The pod's Events say what the agent found.
      - alert: AliquotAllocationsRefused
        expr: increase(aliquot_container_refused_allocations_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has been refused GPU memory."
          description: The container has reached its memory cap. Raise aliquot.dev/memory, or make it use less.
      - alert: AliquotThrottled
        expr: rate(aliquot_container_throttled_seconds_total[5m]) > 0.5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is throttled for more than half of the time."
          description: This is normal for a batch job. For a service, raise aliquot.dev/cores or add replicas.
      - alert: AliquotShortOfBooking
        expr: rate(aliquot_container_missed_seconds_total[5m]) > 0.03
        for: 2m
        labels: {severity: warning}
        annotations:
          # The takers are looked up for the text. As labels, they would restart the alert whenever they changed.
          summary: >-
            {{ $labels.namespace }}/{{ $labels.pod }} misses {{ $value | humanizePercentage }} of its card's time
            {{- $series := printf "aliquot_card_taker_ratio{node=%q, card=%q}" $labels.node $labels.card }}
            {{- range $index, $taker := printf "sort_desc(topk(3, sum_over_time(%s[5m])))" $series | query }}
            {{- if $index }}, {{ else }}, because of {{ end }}{{ $taker.Labels.taker }}
            {{- if eq $taker.Labels.kind "unmanaged" }} (outside aliquot){{ end }}
            {{- end }}.
          description: >-
            The container has work, but gets less than the cores that it booked.
            `aliquot top` in the node's agent shows who takes the time now, with PIDs.
      - alert: AliquotCardNearlyFull
        expr: >-
          aliquot_card_memory_used_bytes > 0.95 * aliquot_card_memory_usable_bytes
          and aliquot_card_memory_allotted_bytes > aliquot_card_memory_usable_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.card }} on {{ $labels.node }} is overbooked and nearly full."
          description: The shares on the card add up to more than its memory, so a tenant can run out below its cap.
      - alert: AliquotCardFailed
        expr: aliquot_card_healthy == 0 and aliquot_card_mig_enabled == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Card {{ $labels.card }} on {{ $labels.node }} has failed, and is no longer offered to pods."
          description: The node's Events give the cause.
      - alert: AliquotAgentNotReady
        expr: aliquot_agent_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} is not ready."
          description: The agent's log and its /readyz endpoint give the reason.
