# The OpenAI and Anthropic routes, in front of workers.yaml.
apiVersion: v1
kind: Service
metadata:
  name: bulkhead
spec:
  selector:
    app.kubernetes.io/name: bulkhead-gateway
  ports:
    - {name: http, port: 9000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bulkhead-gateway
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: bulkhead-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bulkhead-gateway
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would be named BULKHEAD_*
      terminationGracePeriodSeconds: 45 # 5 s of preStop, then the gateway's 30 s
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: bulkhead:0.1.0
          command: [bulkhead, gateway, --host=0.0.0.0, --model-repository=/models, "--worker=bulkhead-workers:8001"]
          envFrom:
            - configMapRef: {name: bulkhead}
            - secretRef: {name: hugging-face, optional: true}
            - secretRef: {name: bulkhead-api-key, optional: true} # with the key BULKHEAD_API_KEY
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void} # the base image asks for every GPU
          ports:
            - {name: http, containerPort: 9000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe: # good while a worker is
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe: # not /health: a restart here cannot bring a worker back
            tcpSocket: {port: http}
            periodSeconds: 10
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/bulkhead}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: home
          emptyDir: {}
        - name: tmp
          emptyDir: {}
