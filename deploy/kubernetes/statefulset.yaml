apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: herds
spec:
  replicas: 4  # As many as peers.yaml lists, for the life of the data.
  serviceName: herds
  podManagementPolicy: Parallel  # In order, rank 0 would wait for rank 1 for ever.
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7400
        runAsGroup: 7400
        fsGroup: 7400
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # A journal's two copies belong on different machines.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: herds
      containers:
        - name: node
          image: herds
          command: [herds-node, --rank=$(RANK), --data-dir=/var/lib/herds]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            # With no CPU limit to read, a node would start a thread for each core of the machine.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - name: NUMBA_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports:
            - name: link
              containerPort: 7400
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          # Passes while a node recovers or computes, so that only a frozen one is killed.
          livenessProbe:
            exec:
              command: [python3, -m, herds_cli.probe, "7400"]
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          # Kills nothing. It holds a rolling update until the rank's second copy is current.
          readinessProbe:
            exec:
              command: [sh, -c, 'exec herdsctl health "$RANK"']
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/herds, readOnly: true}
            - {name: data, mountPath: /var/lib/herds}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: config
          projected:
            defaultMode: 288  # 0440: a node refuses credentials that others can read.
            sources:
              - configMap: {name: herds-peers}
              - secret:
                  name: herds-credentials
                  items: [{key: credentials.pem, path: .herds/credentials.pem}]
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
