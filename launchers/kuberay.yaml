# A KubeRay cluster such as the one in examples/ beside this file, with its dashboard forwarded:
#   kubectl port-forward service/trainbench-head-svc 8265
defaults: [ray, _self_]
address: http://127.0.0.1:8265
placement_s: 900  # time for worker pods to be scheduled
start_s: 1200
