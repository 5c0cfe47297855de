# One pod per node and one rank per GPU, started by torchrun.
#
#   kubectl apply -f sweep.yaml
#   kubectl logs -f -l job-name=rankproof,batch.kubernetes.io/job-completion-index=0 --tail=-1
#
# The Job completes only if the verdict is a pass. For another size, change completions, parallelism and --nnodes.
apiVersion: v1
kind: Service
metadata:
  name: rankproof
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: rankproof
---
apiVersion: batch/v1
kind: Job
metadata:
  name: rankproof
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # No retries. With `backoffLimit: 0`, the first pod to fail would get the others deleted, and pod 0's log with them.
  backoffLimitPerIndex: 0
  activeDeadlineSeconds: 1800
  template:
    spec:
      subdomain: rankproof
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  job-name: rankproof
      containers:
        - name: sweep
          # The image that you train with, plus `pip install` of this repository.
          image: your-training-image
          command: [torchrun]
          args:
            - --nnodes=4
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=rankproof-0.rankproof
            - --master-port=29500
            - -m
            - rankproof
            - sweep
            - --backend=nccl
            - --duration=10m
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # Findings then name the machine and not the pod.
            - name: RANKPROOF_HOST
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            limits:
              nvidia.com/gpu: 8
              # Ask for the RDMA devices that your training pods get, by your cluster's name for them. Without
              # them NCCL falls back to TCP, and a pass says nothing of InfiniBand or RoCE.
              # rdma/ib: 8
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory
