# Two workers of the example. docs/deploy.md shows how to make the image and the Secret.
apiVersion: v1
kind: ConfigMap
metadata:
  name: billing
data:
  dlq.toml: |
    app = "billing"
    release = "${RELEASE}"
    create_topics = false
    log_format = "json"

    [kafka]
    "bootstrap.servers" = "kafka.example.com:9093"
    "security.protocol" = "SASL_SSL"
    "ssl.ca.location" = "/secrets/ca.pem"
    "sasl.mechanism" = "SCRAM-SHA-512"
    "sasl.username" = "billing-worker"
    "sasl.password" = "${file:/secrets/password}"

    [encryption]
    key = "k1"
    keys.k1 = "${file:/secrets/k1}"

    [topics.orders]
    handler = "billing:charge"
    redrive_target = "private"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: billing
spec:
  replicas: 2
  selector:
    matchLabels: { app: billing }
  template:
    metadata:
      labels: { app: billing }
    spec:
      terminationGracePeriodSeconds: 60 # the longest handler timeout, and 30 s to commit and leave
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: registry.example.com/billing:1.0.0
          args: ["worker", "--datadir", "/data/worker", "--web-host", "0.0.0.0"]
          env:
            - { name: RELEASE, value: "1.0.0" }
          ports:
            - { name: web, containerPort: 6066 }
          startupProbe:
            httpGet: { path: /healthz, port: web }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe: # must allow more than the handler timeout, which interrupts a blocked event loop
            httpGet: { path: /healthz, port: web }
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: web }
            periodSeconds: 5
            timeoutSeconds: 2
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /app/dlq.toml, subPath: dlq.toml }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: data, mountPath: /data }
      volumes:
        - { name: config, configMap: { name: billing } }
        - { name: secrets, secret: { secretName: billing, defaultMode: 0440 } }
        - { name: data, emptyDir: {} } # a cache: a new pod rebuilds it from Kafka
