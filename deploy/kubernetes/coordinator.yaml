# A pod that dies is replaced, and its successor resumes from the checkpoint on the volume.
apiVersion: batch/v1
kind: Job
metadata:
  name: tritune-sweep
spec:
  backoffLimit: 10
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Bad input will not get better.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: coordinator
          image: tritune:0.3.0
          args:
            - tritune
            - profile
            - --config-file=/work/sweep.yaml
            - --model-repository=/work/models
            - --checkpoint-directory=/work/checkpoints
            - --export-path=/work/out
            - --output-model-repository-path=/work/out/output_model_repository
            - --agent=tritune-agents:7710
            - --key=/etc/tritune/coordinator.key
            - --agent-wait=900
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: key, mountPath: /etc/tritune, readOnly: true}
            - {name: work, mountPath: /work}
      volumes:
        - name: key
          secret: {secretName: tritune-coordinator-key, defaultMode: 256}
        - name: work
          persistentVolumeClaim: {claimName: tritune-work}
