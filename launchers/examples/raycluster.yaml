# Two nodes of eight GPUs for `launcher=kuberay nodes=2`. Build the image with the same versions
# of trainbench and Ray as the machine that submits, and create the token first:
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
        spec:
          containers:
            - name: worker
              image: *image
              env: *env
              resources:
                limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
