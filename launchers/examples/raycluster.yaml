# Two nodes of eight GPUs for `launcher=kuberay nodes=2`. Build the image from the Dockerfile beside
# this file, in the checkout that you submit from, and create the token first:
#   kubectl create secret generic trainbench --from-literal=auth_token="$(openssl rand -hex 32)"
# Export the same token as RAY_AUTH_TOKEN, with RAY_AUTH_MODE=token, where you submit.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: trainbench
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # the head runs the driver and no ranks
    template:
      spec:
        containers:
          - name: head
            image: &image YOUR-IMAGE
            env: &env
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_worker_niceness, value: "0"}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: trainbench, key: auth_token}
            resources:
              limits: {cpu: 4, memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        # On RoCE the pods also need an interface on the RDMA network. Name your attachment here:
        # metadata:
        #   annotations: {k8s.v1.cni.cncf.io/networks: YOUR-NETWORK}
        spec:
          volumes:
            - name: shared-memory  # NCCL and the data loaders need more than the default 64 MiB
              emptyDir: {medium: Memory}
          containers:
            - name: worker
              image: *image
              env: *env
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
              securityContext:
                capabilities:
                  add: [IPC_LOCK]  # RDMA pins memory
              resources:
                limits:
                  cpu: 64
                  memory: 512Gi
                  nvidia.com/gpu: 8
                  # Without RDMA devices NCCL uses TCP. `kubectl describe node` shows what your
                  # device plug-in calls them, such as rdma/ib or vpc.amazonaws.com/efa.
                  rdma/rdma_shared_device_a: 1
