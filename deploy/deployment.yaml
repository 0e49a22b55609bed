apiVersion: apps/v1
kind: Deployment
metadata:
  name: convserve
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels:
      app.kubernetes.io/name: convserve
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: convserve
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8082"
    spec:
      # A Service named convserve would otherwise inject CONVSERVE_PORT=tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # the preStop delay, then up to 25 s of draining
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: fill-store
          image: convserve-models
          command: [cp, -R, /models/., /store/]
          volumeMounts:
            - { name: store, mountPath: /store }
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { cpu: "1", memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      containers:
        - name: convserve
          image: convserve
          env:
            - name: CONVSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: convserve, key: api-key }
          ports:
            - { name: inference, containerPort: 8080 }
            - { name: management, containerPort: 8081 }
            - { name: metrics, containerPort: 8082 }
          startupProbe:
            httpGet: { path: /v2/health/live, port: inference }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /v2/health/live, port: inference }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: inference }
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            preStop: # keep serving until the pod has left every load balancer
              exec:
                command: [sleep, "10"]
          resources:
            requests: { cpu: "1", memory: 256Mi }
            limits: { cpu: "1", memory: 2Gi } # one worker, with room for the largest inputs
          volumeMounts:
            - { name: store, mountPath: /work/model_store, readOnly: true }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: store
          emptyDir: {}
