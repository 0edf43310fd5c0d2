apiVersion: apps/v1
kind: Deployment
metadata:
  name: nnhal
spec:
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set NNHAL_* variables
      terminationGracePeriodSeconds: 35 # the drain delay and timeout, and some to spare
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: nnhal
          image: nnhal
          args:
            - serve
            - --tokens=/secrets/tokens/tokens
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            - --metrics-listen=0.0.0.0:9464
            - --disk-cache-mb=4096
            - --drain-delay=5 # until the Service has stopped sending connections
            - --max-connection-age=300 # so that clients spread to new replicas
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: health, containerPort: 50052 }
            - { name: direct, containerPort: 50053 }
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe: # slower than the supervisor, which replaces a stuck process after 30 s
            grpc: { port: 50052, service: liveness }
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 5
          resources: # the server sizes its threads and its ledger from the limits
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: # without subPath, so that changed secrets arrive
            - { name: tokens, mountPath: /secrets/tokens, readOnly: true }
            - { name: tls, mountPath: /secrets/tls, readOnly: true }
            - { name: cache, mountPath: /var/cache/nnhal }
      volumes:
        - name: tokens
          secret: { secretName: nnhal-tokens }
        - name: tls
          secret: { secretName: nnhal-tls, defaultMode: 0440 }
        - name: cache
          emptyDir: { sizeLimit: 6Gi }
