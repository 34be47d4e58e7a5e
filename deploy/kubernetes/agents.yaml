# Headless, so that its name resolves to every agent that is ready.
apiVersion: v1
kind: Service
metadata:
  name: tritune-agents
spec:
  clusterIP: None
  selector:
    app: tritune-agent
  ports:
    - name: grpc
      port: 7710
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tritune-agent
spec:
  replicas: 4
  selector:
    matchLabels:
      app: tritune-agent
  template:
    metadata:
      labels:
        app: tritune-agent
    spec:
      # Agents run the code that they are sent, so they get no token for the cluster.
      automountServiceAccountToken: false
      # Long enough for a running point to finish.
      terminationGracePeriodSeconds: 660
      containers:
        - name: agent
          image: tritune:0.3.0
          # A `command` would replace the image's entrypoint, which sets up CUDA's compatibility libraries.
          args: [tritune-agent, serve, "--listen=0.0.0.0:7710", --key=/etc/tritune/agent.key, --state-dir=/var/lib/tritune]
          # A pod cannot set ulimits, so this lifts the limit on locked memory instead.
          securityContext:
            capabilities: {add: [IPC_LOCK]}
          ports:
            - containerPort: 7710
          resources:
            # Requests equal limits, so that every agent has the same share of its node.
            limits:
              nvidia.com/gpu: 1
              cpu: "8"
              memory: 32Gi
          # Kubernetes' own gRPC probe cannot speak TLS. Each of these starts a Python, so they are sparing.
          startupProbe:
            exec:
              command: [tritune-agent, health, --key=/etc/tritune/agent.key]
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 60
          readinessProbe:
            exec:
              command: [tritune-agent, health, --key=/etc/tritune/agent.key]
            periodSeconds: 30
            timeoutSeconds: 10
          livenessProbe:
            exec:
              command: [tritune-agent, health, --key=/etc/tritune/agent.key]
            periodSeconds: 60
            timeoutSeconds: 10
          volumeMounts:
            - {name: key, mountPath: /etc/tritune, readOnly: true}
            - {name: state, mountPath: /var/lib/tritune}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: key
          secret: {secretName: tritune-agent-key, defaultMode: 256}
        - name: state
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
