# The claim older must be ReadOnlyMany.
apiVersion: v1
kind: ConfigMap
metadata:
  name: older
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: older
data:
  profile.toml: |
    format = 1
    memory = "8192 MiB"
    memory_free = "6963 MiB"
    os = "linux"
    arch = "x86_64"
    wsl = false
    python = "3.11"
    cpu = "CPU"
    cores = 1
    cpu_flags = ["avx", "avx2", "f16c", "fma"]
    compiler = true
    python_headers = true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: older
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: older
spec:
  replicas: 2
  progressDeadlineSeconds: 18600
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: older
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stoker
        app.kubernetes.io/instance: older
      annotations:
        stoker/files: "3716ffc022d8"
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
      terminationGracePeriodSeconds: 43
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: stoker
            app.kubernetes.io/instance: older
        matchLabelKeys:
        - pod-template-hash
      - maxSkew: 1
        topologyKey: topology.kubernetes.io/zone
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: stoker
            app.kubernetes.io/instance: older
        matchLabelKeys:
        - pod-template-hash
      initContainers:
      - name: prepare
        image: localhost/stoker-test:1
        args:
        - prepare
        - /srv/older
        - --backend
        - transformers
        - --dtype
        - float16
        - --context
        - "2048"
        - --quantize
        - none
        - --concurrency
        - "8"
        - --cache-tokens
        - "16384"
        - --name
        - older
        - --strict
        - --no-install
        - --log-format
        - json
        - --profile
        - /etc/stoker/profile.toml
        - --lock-timeout
        - "86400"
        env:
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              name: older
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
          mountPath: /srv/older
          readOnly: true
        - name: files
          mountPath: /etc/stoker
        resources:
          requests:
            cpu: "1"
            memory: "1024Mi"
            ephemeral-storage: "1344Mi"
          limits:
            memory: "1024Mi"
      containers:
      - name: server
        image: localhost/stoker-test:1
        args:
        - run
        - /srv/older
        - --backend
        - transformers
        - --dtype
        - float16
        - --context
        - "2048"
        - --quantize
        - none
        - --concurrency
        - "8"
        - --cache-tokens
        - "16384"
        - --name
        - older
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
              name: older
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
          mountPath: /srv/older
          readOnly: true
        - name: files
          mountPath: /etc/stoker
        ports:
        - name: http
          containerPort: 8000
        resources:
          requests:
            cpu: "1"
            memory: "1664Mi"
          limits:
            memory: "1664Mi"
            cpu: "1"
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
          sizeLimit: "64Mi"
      - name: model
        persistentVolumeClaim:
          claimName: older
      - name: files
        configMap:
          name: older
---
apiVersion: v1
kind: Service
metadata:
  name: older
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: older
spec:
  selector:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: older
  ports:
  - name: http
    port: 8000
    targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: older
  labels:
    app.kubernetes.io/name: stoker
    app.kubernetes.io/instance: older
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: stoker
      app.kubernetes.io/instance: older
