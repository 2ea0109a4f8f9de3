# DeepSeek-V3.1 on one node of eight H200s. First push the image, and make the volume claim `latentserve-cache` and:
#   kubectl create secret generic latentserve --from-literal=LATENTSERVE_API_KEY=... --from-literal=HF_TOKEN=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: latentserve
spec:
  replicas: 1
  strategy: {type: Recreate} # the new pod needs the old one's GPUs
  progressDeadlineSeconds: 7200 # a first start downloads the weights
  selector:
    matchLabels: {app: latentserve}
  template:
    metadata:
      labels: {app: latentserve}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 150 # more than the pause and the drain together
      securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: latentserve
          image: latentserve:0.2.0
          args: [deepseek-ai/DeepSeek-V3.1, --dp=8, --max-restarts=3, --drain-timeout=120, --log-format=json]
          envFrom:
            - secretRef: {name: latentserve}
          ports:
            - {name: http, containerPort: 8000}
          # There is no liveness probe: the launcher itself exits when a process dies or hangs.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 6
          lifecycle:
            preStop: # a drain refuses new requests, so the Service drops the pod first
              exec: {command: [sleep, "10"]}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: latentserve-cache}}
        - {name: shm, emptyDir: {medium: Memory}} # NCCL needs more than a container's 64 MiB
---
apiVersion: v1
kind: Service
metadata:
  name: latentserve
spec:
  selector: {app: latentserve}
  ports:
    - {name: http, port: 8000}
