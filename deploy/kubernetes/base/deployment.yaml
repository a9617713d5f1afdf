apiVersion: apps/v1
kind: Deployment
metadata:
  name: occfm
spec:
  # One for each shard, and a standby. Workers hold no state: it is all in Kafka and the store.
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A new pod is first ready as a standby. This gives it time to fail before the next one is replaced.
  minReadySeconds: 20
  template:
    spec:
      # After SIGTERM a worker commits its step and writes a last checkpoint for each shard.
      terminationGracePeriodSeconds: 120
      # A Service called occfm would add variables such as OCCFM_PORT, which look like settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: occfm}
      containers:
        - name: worker
          image: occfm:0.3.0
          args: [run, --config, /etc/occfm/occfm.toml]
          ports:
            - {name: metrics, containerPort: 9464}
          env:
            - {name: OCCFM_CHECKPOINT__CACHE, value: /var/cache/occfm}
          envFrom:
            # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, unless the pod has an identity of its own.
            - secretRef: {name: occfm-store, optional: true}
          # No CPU limit: throttling adds to the latency of every prediction.
          resources:
            requests: {cpu: "1", memory: 4Gi, ephemeral-storage: 1Gi}
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/occfm, readOnly: true}
            - {name: kafka, mountPath: /run/secrets/kafka, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: open-events, mountPath: /var/cache/occfm}
      volumes:
        - name: settings
          configMap: {name: occfm}
        - name: kafka
          secret: {secretName: occfm-kafka, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
        # A cache: docs/guides/sizing.md says how large. When a volume of its own is full, the shard pauses.
        # An emptyDir shares the node's disk, and the kubelet would evict the pod before that is full.
        - name: open-events
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  requests: {storage: 10Gi}
