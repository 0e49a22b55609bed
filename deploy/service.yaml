apiVersion: v1
kind: Service
metadata:
  name: convserve
spec:
  selector:
    app.kubernetes.io/name: convserve
  ports:
    - { name: inference, port: 8080, targetPort: inference }
