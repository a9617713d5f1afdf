apiVersion: apps/v1
kind: Deployment
metadata:
  name: occfm-serve
spec:
  # Each uses about one core, and follows the store by itself.
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: occfm:0.3.0
          args: [serve, --config, /etc/occfm/occfm.toml]
          ports:
            - {name: http, containerPort: 8501}
          env:
            - {name: OCCFM_SERVE__HOST, value: 0.0.0.0}
            # The pod does not start without this secret, nor with an empty one.
            - name: OCCFM_SERVE__TOKEN
              valueFrom:
                secretKeyRef: {name: occfm-serve, key: token}
          envFrom:
            - secretRef: {name: occfm-store, optional: true}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          # Requests go on coming until the Service has dropped the pod.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 60
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/occfm, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: occfm}
        - name: tmp
          emptyDir: {}
