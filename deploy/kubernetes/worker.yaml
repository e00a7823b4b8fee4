apiVersion: apps/v1
kind: Deployment
metadata:
  name: mentionflow-worker
spec:
  # `replicas` is omitted: scaling.yaml sets it, and applying this file must not reset it.
  selector:
    matchLabels: {app.kubernetes.io/name: mentionflow-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mentionflow-worker, app.kubernetes.io/part-of: mentionflow}
    spec:
      automountServiceAccountToken: false
      # A Service's name would otherwise become variables that begin with MENTIONFLOW_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: mentionflow
          args: [run]
          envFrom:
            - configMapRef: {name: mentionflow}
            - secretRef: {name: mentionflow, optional: true}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 768Mi}
            limits: {memory: 1536Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
