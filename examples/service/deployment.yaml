apiVersion: apps/v1
kind: Deployment
metadata:
  name: support
spec:
  replicas: 3
  selector:
    matchLabels: {app: support}
  template:
    metadata:
      labels: {app: support}
    spec:
      terminationGracePeriodSeconds: 60  # This is more than the pause below and gunicorn's graceful_timeout.
      containers:
        - name: support
          image: support:1.0.0
          ports:
            - containerPort: 8000
          env:
            - name: RELEASE
              value: "1.0.0"
            - name: DATABASE_URL
              valueFrom: {secretKeyRef: {name: support, key: database-url}}
            - name: ARCAEON_STORE  # This user has the role arcaeon_agent.
              valueFrom: {secretKeyRef: {name: audit-agent, key: store}}
            - name: ARCAEON_SUBJECT_KEY
              valueFrom: {secretKeyRef: {name: audit-agent, key: subject-key}}
            - name: ARCAEON_CONTENT_PUBLIC_KEY  # The pod can encrypt content, and cannot read it.
              valueFrom: {secretKeyRef: {name: audit-agent, key: content-public-key}}
          readinessProbe:
            httpGet: {path: /ready, port: 8000}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop:  # The pod keeps serving until the load balancer has stopped sending it requests.
              exec: {command: [sleep, "5"]}
