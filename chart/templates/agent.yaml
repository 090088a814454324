{{- /* This DaemonSet runs the agent on each GPU node. */}}
{{- $agent := .Values.agent }}
{{- $paths := .Values.paths }}
{{- $driverRoot := clean $paths.driverRoot }}
{{- $isDra := eq .Values.mode "dra" }}
{{- $simulated := .Values.simulatedCards }}
{{- $machine := printf "%s/simulator-%s" $paths.state (toJson $simulated | sha256sum | trunc 8) }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "aliquot.namespaced" (list . "aliquot-agent") | nindent 2 }}
spec:
  # Two agents must never run on one node, so there is no surge. Running pods keep their limits without an agent,
  # so many nodes can be updated at once.
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  selector:
    matchLabels: {app.kubernetes.io/name: aliquot-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: aliquot-agent}
    spec:
      {{- include "aliquot.podSettings" (list . $agent) | nindent 6 }}
      {{- if and $agent.nodeLabels (not $agent.nodeSelector) (not $simulated) }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $agent.nodeLabels }}
              - matchExpressions:
                  - {key: {{ quote . }}, operator: Exists}
                  - {key: {{ quote . }}, operator: NotIn, values: ["false"]}
              {{- end }}
      {{- end }}
      serviceAccountName: aliquot-agent
      # The agent must see the host's PIDs, to match the processes that the driver lists to their containers.
      hostPID: true
      securityContext: {runAsUser: 0}
      {{- if $simulated }}
      {{- $sizes := list }}
      {{- $models := list }}
      {{- range $simulated }}
      {{- $sizes = append $sizes .memory }}
      {{- $models = append $models (.model | default "GPU") }}
      {{- end }}
      initContainers:
        - name: simulator
          {{- include "aliquot.container" . | nindent 10 }}
          command:
            - aliquot
            - simulator
            - create
            - {{ quote $machine }}
            - --reuse
            - {{ join "," $sizes | printf "--cards=%s" | quote }}
            - {{ join "," $models | printf "--models=%s" | quote }}
            - {{ printf "--cdi-spec=%s/simulated-gpu.json" $paths.cdi | quote }}
          resources: {{ toJson $agent.resources }}
          securityContext: {{- include "aliquot.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: {{ quote $paths.state }}}
            - {name: cdi, mountPath: {{ quote $paths.cdi }}}
      {{- end }}
      containers:
        - name: agent
          {{- include "aliquot.container" . | nindent 10 }}
          command: [aliquot-agent]
          args:
            - --mode={{ .Values.mode }}
            - --listen=0.0.0.0:{{ $agent.port }}
            - {{ printf "--driver-root=%s" (ternary (printf "/driver-root/%s" (base $driverRoot) | clean) $machine (empty $simulated)) | quote }}
            - {{ printf "--kubelet-dir=%s" $paths.kubelet | quote }}
            - {{ printf "--cdi-dir=%s" $paths.cdi | quote }}
            - {{ printf "--static-cdi-dir=%s" $paths.staticCdi | quote }}
            - {{ printf "--state-dir=%s" $paths.state | quote }}
            - {{ printf "--run-dir=%s" $paths.run | quote }}
            - --memory-ratio={{ .Values.oversubscription.memory }}
            - --cores-ratio={{ .Values.oversubscription.cores }}
            - --pods-per-card={{ .Values.podsPerCard }}
            - --card-resource={{ .Values.cardResource }}
            {{- if not .Values.board }}
            - --no-board
            {{- end }}
            {{- if .Values.compatibility.enabled }}
            - --compatibility
            {{- end }}
            {{- if .Values.watchdog.evict }}
            - --evict
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if $simulated }}
            - {name: SIMULATED_GPU_DIR, value: {{ quote $machine }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ $agent.port }}}
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {port: metrics, path: /readyz}
            periodSeconds: 5
          resources: {{ toJson $agent.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $simulated }}
            # These let the agent read and remove files that tenants created under other user IDs.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER]}
            {{- else }}
            # NVML opens the cards' device files, which only a privileged container may do.
            privileged: true
            {{- end }}
          volumeMounts:
            - {name: state, mountPath: {{ quote $paths.state }}}
            - {name: run, mountPath: {{ quote $paths.run }}}
            {{- if $isDra }}
            - {name: cdi, mountPath: {{ quote $paths.cdi }}}
            - {name: static-cdi, mountPath: {{ quote $paths.staticCdi }}, readOnly: true}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" $paths.kubelet | quote }}}
            {{- end }}
            # The ledgers of pods in attach mode are in their volumes. So are those of pods on MIG instances in dra mode.
            - name: pods
              mountPath: {{ printf "%s/pods" $paths.kubelet | quote }}
              readOnly: true
              mountPropagation: HostToContainer
            {{- if not $simulated }}
            - {name: driver, mountPath: /driver-root, readOnly: true, mountPropagation: HostToContainer}
            - {name: devices, mountPath: /dev}
            {{- end }}
      volumes:
        - {name: state, hostPath: {path: {{ quote $paths.state }}, type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: {{ quote $paths.run }}, type: DirectoryOrCreate}}
        {{- if or $isDra $simulated }}
        - {name: cdi, hostPath: {path: {{ quote $paths.cdi }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- if $isDra }}
        - {name: static-cdi, hostPath: {path: {{ quote $paths.staticCdi }}, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $paths.kubelet | quote }}, type: Directory}}
        {{- end }}
        - {name: pods, hostPath: {path: {{ printf "%s/pods" $paths.kubelet | quote }}, type: Directory}}
        {{- if not $simulated }}
        # The parent of the driver's root is mounted, because a driver container mounts that root again at each start.
        - {name: driver, hostPath: {path: {{ dir $driverRoot | quote }}}}
        - {name: devices, hostPath: {path: /dev}}
        {{- end }}
