# Push the image that Dockerfile builds, and put its name below. Then make the credentials and apply:
#   dtrain cluster up --workers 0 && dtrain cluster down
#   kubectl create secret generic dtrain-tls --from-file scheduler.dtrain/certificate.pem --from-file scheduler.dtrain/key.pem
#   kubectl apply -f kubernetes.yaml
# A client must reach the workers' pods, so run it in a pod with the label dtrain: client and the same secret.
apiVersion: v1
kind: Service
metadata: {name: dtrain-scheduler}
spec:
  selector: {dtrain: scheduler}
  ports: [{port: 8786}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: dtrain-scheduler}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {dtrain: scheduler}}
  template:
    metadata: {labels: {dtrain: scheduler}}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: scheduler
          image: dtrain
          command:
            - dask
            - scheduler
            - --port=8786
            - --tls-ca-file=/tls/certificate.pem
            - --tls-cert=/tls/certificate.pem
            - --tls-key=/tls/key.pem
            - --protocol=tls
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          resources: {requests: {cpu: 500m}, limits: {memory: 1Gi}}
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: dtrain-tls, defaultMode: 0440}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: dtrain-worker}
spec:
  replicas: 2
  selector: {matchLabels: {dtrain: worker}}
  template:
    metadata: {labels: {dtrain: worker}}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: worker
          image: dtrain
          command:
            - dask
            - worker
            - tls://dtrain-scheduler:8786
            - --host=$(POD_IP)
            - --nthreads=4
            # Under the pod's limit, at which Kubernetes would kill the worker along with its rank.
            - --memory-limit=14GiB
            - --local-directory=/scratch
            - --tls-ca-file=/tls/certificate.pem
            - --tls-cert=/tls/certificate.pem
            - --tls-key=/tls/key.pem
            - --protocol=tls
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          env: [{name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
          resources: {limits: {cpu: "4", memory: 16Gi}}
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}, {name: scratch, mountPath: /scratch}]
      volumes: [{name: tls, secret: {secretName: dtrain-tls, defaultMode: 0440}}, {name: scratch, emptyDir: {}}]
---
# Traffic between ranks has no TLS, so only dtrain's own pods may reach these.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: dtrain}
spec:
  podSelector: {matchExpressions: [{key: dtrain, operator: In, values: [scheduler, worker]}]}
  ingress: [{from: [{podSelector: {matchExpressions: [{key: dtrain, operator: Exists}]}}]}]
