# Holds models/ and sweep.yaml, and gets the checkpoint and the results.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tritune-work
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
