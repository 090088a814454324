groups:
  - name: aliquot
    rules:
      - alert: AliquotShareNotEnforced
        expr: aliquot_container_violation == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is not held to a share ({{ $labels.kind }})."
          description: Its neighbours on the card can run short. The pod's Events say what the driver has shown.
      - alert: AliquotAllocationsRefused
        expr: increase(aliquot_container_refused_allocations_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has been refused GPU memory."
          description: It is at its memory share. Raise aliquot.dev/memory, or have it use less.
      - alert: AliquotThrottled
        expr: rate(aliquot_container_throttled_seconds_total[5m]) > 0.5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} waits for its share over half the time."
          description: That is as it should be for a batch job. For a service, raise aliquot.dev/cores or add replicas.
      - alert: AliquotCardNearlyFull
        expr: >-
          aliquot_card_memory_used_bytes > 0.95 * aliquot_card_memory_usable_bytes
          and aliquot_card_memory_allotted_bytes > aliquot_card_memory_usable_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.card }} on {{ $labels.node }} is overbooked and nearly full."
          description: Its tenants can run out of memory below their shares.
      - alert: AliquotCardFailed
        expr: aliquot_card_healthy == 0 and aliquot_card_mig_enabled == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Card {{ $labels.card }} on {{ $labels.node }} has failed, and is withdrawn."
          description: The node's Events give the cause.
      - alert: AliquotAgentNotReady
        expr: aliquot_agent_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} is not ready."
          description: Its log and its /readyz say why.
