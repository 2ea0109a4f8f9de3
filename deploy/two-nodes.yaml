# DeepSeek-V3.1 on two nodes of eight GPUs, for Kubernetes 1.28 or later. First push the image, and:
#   kubectl create secret generic latentserve --from-literal=LATENTSERVE_SECRET=$(openssl rand -hex 32) \
#     --from-literal=LATENTSERVE_API_KEY=... --from-literal=HF_TOKEN=...
# Add your cluster's RDMA resource to `limits`; without it NCCL uses TCP between the nodes.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: latentserve
spec:
  replicas: 2
  serviceName: latentserve-nodes
  podManagementPolicy: Parallel # neither is ready without the other
  updateStrategy: {type: OnDelete} # nodes must match, so delete both pods to apply a change
  selector:
    matchLabels: {app: latentserve}
  template:
    metadata:
      labels: {app: latentserve}
    spec:
      terminationGracePeriodSeconds: 150
      securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: latentserve # if one node fails both exit, and both are started again
          image: latentserve:0.2.0
          args:
            - deepseek-ai/DeepSeek-V3.1
            - --dp=16
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --dist-init-addr=latentserve-0.latentserve-nodes:29500
            - --drain-timeout=120
            - --log-format=json
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          envFrom:
            - secretRef: {name: latentserve}
          readinessProbe: # only node 0 has HTTP
            exec:
              command:
                - sh
                - -c
                - test "$NODE_RANK" != 0 || python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"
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
        - {name: shm, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Ti}
---
apiVersion: v1
kind: Service
metadata:
  name: latentserve-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the nodes meet before they are ready
  selector: {app: latentserve}
---
apiVersion: v1
kind: Service
metadata:
  name: latentserve
  annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
spec:
  selector: {statefulset.kubernetes.io/pod-name: latentserve-0}
  ports:
    - {name: http, port: 8000}
