# Two copies stand the loss of one disk at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: herds
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: herds
