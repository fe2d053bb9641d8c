# Gives rank R the name herds-R.herds. Callers pick ranks themselves, so nothing is balanced.
apiVersion: v1
kind: Service
metadata:
  name: herds
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # A rank is ready only once it has reached the next.
  ports:
    - name: link
      port: 7400
