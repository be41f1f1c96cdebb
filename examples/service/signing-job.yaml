apiVersion: batch/v1
kind: CronJob
metadata:
  name: audit-signing
spec:
  schedule: "* * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0  # The next minute's job tries again.
      activeDeadlineSeconds: 600
      template:
        spec:
          restartPolicy: Never
          securityContext: {fsGroup: 65534}
          containers:
            - name: sign
              image: support:1.0.0
              command:
                - sh
                - -c
                - arcaeon-instrument seal; sealed=$?; arcaeon-instrument pin && exit $sealed
              env:
                - name: ARCAEON_STORE  # This user has the role arcaeon_signer.
                  valueFrom: {secretKeyRef: {name: audit-signer, key: store}}
                - name: ARCAEON_SIGNING_KEY
                  valueFrom: {secretKeyRef: {name: audit-signer, key: signing-key}}
                - name: ARCAEON_WITNESS
                  valueFrom: {secretKeyRef: {name: audit-signer, key: witness-url}}
                - name: ARCAEON_WITNESS_KEY
                  valueFrom: {secretKeyRef: {name: audit-signer, key: witness-key}}
                - name: XDG_CACHE_HOME  # Without this cache, every job reads every ledger from its start.
                  value: /cache
              volumeMounts:
                - {name: cache, mountPath: /cache}
          volumes:
            - name: cache
              persistentVolumeClaim: {claimName: audit-signing-cache}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: audit-signing-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
