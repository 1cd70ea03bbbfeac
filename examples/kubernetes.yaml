apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-7b
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: my-7b
spec:
  replicas: 1
  progressDeadlineSeconds: 18600
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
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
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 50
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
          mountPath: /models/my-7b
          readOnly: true
        resources:
          requests:
            cpu: "1"
            memory: "1024Mi"
            ephemeral-storage: "13632Mi"
          limits:
            memory: "1024Mi"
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
        - --offline
        env:
        - name: STOKER_API_KEY
          valueFrom:
            secretKeyRef:
              name: my-7b
              key: api-key
              optional: false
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
          mountPath: /models/my-7b
          readOnly: true
        ports:
        - name: http
          containerPort: 8000
        resources:
          requests:
            cpu: "2"
            memory: "6080Mi"
            nvidia.com/gpu: 1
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
        lifecycle:
          preStop:
            sleep:
              seconds: 5
      volumes:
      - name: cache
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      - name: shm
        emptyDir:
          medium: Memory
          sizeLimit: "1024Mi"
      - name: model
        persistentVolumeClaim:
          claimName: models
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
