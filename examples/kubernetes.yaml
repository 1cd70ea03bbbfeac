# With one replica, each restart is an outage of about 4 min: the old pod stops first. Give --replicas 2, or --surge if the cluster has spare cards for a second pod.
# The claim models must hold the files of /home/me/my-7b in my-7b.
# Where NVIDIA's runtime is not the nodes' default, as on k3s, give --runtime-class nvidia.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-7b
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: my-7b
spec:
  replicas: 1
  progressDeadlineSeconds: 780
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: my-7b
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stoker
        app.kubernetes.io/instance: my-7b
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 680
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: nvidia.com/gpu.product
                operator: In
                values:
                - NVIDIA-L4
            - matchExpressions:
              - key: cloud.google.com/gke-accelerator
                operator: In
                values:
                - nvidia-l4
            - matchExpressions:
              - key: node.kubernetes.io/instance-type
                operator: In
                values:
                - g6.xlarge
                - g6.2xlarge
                - g6.4xlarge
                - g6.8xlarge
                - g6.12xlarge
                - g6.16xlarge
                - g6.24xlarge
                - g6.48xlarge
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
      initContainers:
      - name: prepare
        image: my-team/stoker:1
        args:
        - prepare
        - /models/my-7b
        - --prefer
        - quality
        - --backend
        - vllm
        - --dtype
        - bfloat16
        - --context
        - "4096"
        - --quantize
        - none
        - --cache-bits
        - "16"
        - --concurrency
        - "8"
        - --cache-tokens
        - "14592"
        - --devices
        - "0"
        - --name
        - my-7b
        - --strict
        - --no-install
        - --log-format
        - json
        - --profile
        - l4
        - --lock-timeout
        - "86400"
        env:
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              name: my-7b
              key: hf-token
              optional: true
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: cache
          mountPath: /cache
        - name: tmp
          mountPath: /tmp
        - name: shm
          mountPath: /dev/shm
        - name: model
          mountPath: /models
          readOnly: true
        resources:
          requests:
            cpu: "1"
            memory: "1Gi"
            ephemeral-storage: "1Gi"
          limits:
            memory: "1Gi"
      containers:
      - name: server
        image: my-team/stoker:1
        args:
        - run
        - /models/my-7b
        - --prefer
        - quality
        - --backend
        - vllm
        - --dtype
        - bfloat16
        - --context
        - "4096"
        - --quantize
        - none
        - --cache-bits
        - "16"
        - --concurrency
        - "8"
        - --cache-tokens
        - "14592"
        - --devices
        - "0"
        - --name
        - my-7b
        - --strict
        - --no-install
        - --log-format
        - json
        - --host
        - "0.0.0.0"
        - --port
        - "8000"
        - --api-key-file
        - /etc/stoker-key/api-key
        - --drain-timeout
        - "660"
        - --offline
        env:
        - name: HOME
          value: /cache
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: cache
          mountPath: /cache
        - name: tmp
          mountPath: /tmp
        - name: shm
          mountPath: /dev/shm
        - name: model
          mountPath: /models
          readOnly: true
        - name: key
          mountPath: /etc/stoker-key
          readOnly: true
        ports:
        - name: http
          containerPort: 8000
        resources:
          requests:
            memory: "6080Mi"
            nvidia.com/gpu: 1
            cpu: "2"
          limits:
            memory: "6080Mi"
            nvidia.com/gpu: 1
        startupProbe:
          httpGet:
            path: /readyz
            port: http
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 840
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 1
        livenessProbe:
          httpGet:
            path: /livez
            port: http
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 6
          terminationGracePeriodSeconds: 30
        lifecycle:
          preStop:
            sleep:
              seconds: 5
      volumes:
      - name: cache
        persistentVolumeClaim:
          claimName: my-7b-cache-8gi
      - name: tmp
        emptyDir: {}
      - name: shm
        emptyDir:
          medium: Memory
          sizeLimit: "1Gi"
      - name: model
        persistentVolumeClaim:
          claimName: models
      - name: key
        secret:
          secretName: my-7b
          items:
          - key: api-key
            path: api-key
          defaultMode: 288
---
apiVersion: v1
kind: Service
metadata:
  name: my-7b
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: my-7b
spec:
  selector:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: my-7b
  ports:
  - name: http
    port: 8000
    targetPort: http
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: my-7b-cache-8gi
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: my-7b
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: "8Gi"
