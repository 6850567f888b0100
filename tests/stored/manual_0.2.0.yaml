# Everything that the manual of release 0.2.0 shows. It must keep working, so never edit this list.

# These must parse.
commands:
  - trainbench run launcher=slurm nodes=2 launcher.gpus_per_node=8
  - trainbench run --config-dir examples/ddp benchmark=ddp
  - trainbench list
  - trainbench net launcher=slurm nodes=4
  - trainbench scale launcher=slurm nodes=1,2,4
  - trainbench compare results/before results/after --tolerance 3%
  - trainbench report results/after
  - trainbench audit path/to/logs --ruleset 6.0.0
  - trainbench infer
  - trainbench audit logs/ --ruleset 6.0.0
  - trainbench audit training_results_v5.1 --json
  - trainbench audit Example/ --csv
  - trainbench audit PATH
  - trainbench run --config-dir examples/own_workload benchmark=next_byte
  - trainbench infer system=endpoint system.url=http://gpu1:8000/v1 preset=llama3.1-8b price.hourly=2.5
  - trainbench infer system=language system.model=my_model scenario=offline
  - trainbench infer system.max_batch=1,8,32 price.hourly=0.2
  - trainbench infer system=endpoint system.url=https://HOST/v1 system.api_key_env=MY_KEY
  - trainbench infer system=endpoint launcher=slurm launcher.gpus_per_node=8 system.serve='vllm serve MODEL --host 127.0.0.1 --port {port} --no-enable-prefix-caching' system.extra.ignore_eos=true
  - trainbench infer rank results/a results/b --prices prices.csv price.target_qps=500 --plot both.svg
  - trainbench infer what-if results/a limit.ttft_ms=300 replicas=4 qps=100
  - trainbench infer what-if service_times.csv workers=8 limit.latency_ms=300
  - trainbench infer published summary_results.json model=llama2-70b-99 scenario=server division=closed availability=available accelerator=H200
  - trainbench infer published inference_results/closed/AMD
  - trainbench run benchmark=gpt_oss_tiny launcher=slurm nodes=2 launcher.gpus_per_node=8
  - trainbench run benchmark=gpt_oss_20b launcher=slurm nodes=2 launcher.gpus_per_node=8 benchmark.data.folder=/data/c4
  - trainbench rcp show NAME --ruleset 6.0
  - trainbench run
  - trainbench net launcher=slurm nodes=2,4,8 launcher.gpus_per_node=8
  - trainbench net launcher=slurm nodes=4 net.collectives=all_reduce net.sizes=4M,1g
  - trainbench net launcher=slurm nodes=4 launcher.env.NCCL_ALGO=Ring,Tree net.pairs=false
  - trainbench run launcher=slurm nodes=4 launcher.min_busbw=200GB/s
  - trainbench net --from all_reduce.log alltoall.log
  - trainbench resume DIR launcher.exclude=NODE
  - trainbench scale benchmark=NAME scale.quick=true scale.profile_s=2
  - trainbench doctor launcher=ray launcher.address=auto nodes=2
  - trainbench run launcher=ray launcher.address=auto nodes=2
  - trainbench report results/my-series
  - trainbench report training_results_v5.1 --ruleset 5.1 --to round.html
  - trainbench compare results/before results/after
  - trainbench compare 4f2a9c0e5b7d41c3a8e6d2f1b0c97a35 results/after
  - trainbench compare results/mine training_results_v5.1 --ruleset 5.1
  - trainbench rcp list
  - trainbench rcp show llama31_8b --ruleset 5.1.0
  - trainbench rcp generate benchmark.global_batch_size=16,32,64 out=results/reference
  - trainbench rcp import results/reference/rcp.json
  - trainbench rcp generate benchmark.global_batch_size=16,32,64 runs=30 device=cpu tracking=off
  - trainbench scale launcher=slurm nodes=1,2,4 scale.kind=weak
  - trainbench scale launcher=slurm nodes=2,4 deepspeed=zero1,zero3 scale.quick=true
  - trainbench scale --from results/slow results/fast scale.bandwidths=400Gbit
  - trainbench net launcher=slurm procs_per_node=1 nodes=4
  - trainbench scale launcher=slurm procs_per_node=1 nodes=1,2,4 scale.kind=weak benchmark.global_batch_size=16 benchmark.runs=5
  - trainbench scale --from training_results_v5.1/NVIDIA/results/theia_*/llama31_8b --ruleset 5.1
  - trainbench run deepspeed=zero3 out=results/z3
  - trainbench run --dry-run
  - trainbench run --detach out=results/long
  - trainbench status results/long
  - trainbench cancel results/long
  - trainbench resume results/long
  - trainbench data fetch
  - trainbench data fetch --from /media/usb
  - trainbench data verify
  - trainbench publish DIR
  - trainbench doctor launcher=slurm nodes=2
  - trainbench run launcher=slurm nodes=2 launcher.partition=gpu launcher.gpus_per_node=8
  - trainbench run launcher=apptainer launcher.container.image=/images/train.sif
  - trainbench run launcher=pyxis launcher.container.image=/images/train.sqsh 'launcher.container.mounts=[/datasets:/datasets]'
  - trainbench export SERIES LOGS --to Example --ruleset 6.0.0 --system box.yaml --code src/
  - trainbench audit Example --ruleset 6.0.0
  - trainbench run benchmark=llama_tiny,dlrm_tiny,rgat_tiny,flux_tiny out=check launcher=slurm nodes=2 launcher.gpus_per_node=8
  - trainbench run benchmark=flux1 benchmark.data.folder=/data/flux launcher=slurm nodes=2 launcher.gpus_per_node=8
  - trainbench data fetch benchmark=NAME --from FOLDER
  - trainbench data fetch benchmark=NAME
  - trainbench rcp show NAME
  - trainbench rcp generate benchmark=mine out=results/reference
  - trainbench run benchmark=mine launcher=ours nodes=2 procs_per_node=1 out=results/series
  - trainbench scale benchmark=mine launcher=ours nodes=1,2 procs_per_node=1 out=results/study
  - trainbench compare results/series results/study/points/1/series
  - trainbench report results/series
  - trainbench report results/study
  - trainbench audit logs --bert-train-samples
  - trainbench resume DIR --accept-changes

# Each of these must be planned by --dry-run. Together they set every key and choose every file.
keys:
  - >-
    run benchmark=llama_tiny launcher=local deepspeed=zero0 nodes=1 procs_per_node=2 device=cpu
    runs=3 seed=1 out=out rcp=rcp.json tracking=off experiment=ours
    launcher.kind=local launcher.env.HF_TOKEN=null 'launcher.bind=numactl --cpunodebind={local_rank}'
    launcher.before_run=true launcher.after_run=true launcher.clear_cache=sync launcher.interface=lo
    launcher.min_busbw=200GB/s launcher.peak_tflops=989 launcher.retries=1 launcher.start_s=60
    launcher.silence_s=30 launcher.stall_s=600
  - >-
    run deepspeed=zero3 benchmark.name=mine benchmark.runs=5 benchmark.division=open
    benchmark.target.value=3 benchmark.target.direction=min benchmark.target.metric=loss
    benchmark.global_batch_size=16 benchmark.ruleset=null benchmark.revision=v1
    benchmark.workload._target_=trainbench.workloads.llama.Llama benchmark.workload.layers=4
    benchmark.workload.hidden=160 benchmark.workload.ffn=512 benchmark.parameters=1000
    benchmark.samples=[10,10] benchmark.eval_every=null benchmark.eval_epochs=0.05
    benchmark.save=model benchmark.max_steps=100 benchmark.compile=true
    benchmark.optimizer.name=adam benchmark.optimizer.lr=1e-3 benchmark.optimizer.betas=[0.9,0.99]
    benchmark.optimizer.eps=1e-6 benchmark.optimizer.weight_decay=0
    benchmark.optimizer.decay_vectors=false benchmark.optimizer.clip=0
    benchmark.optimizer.warmup_steps=0 benchmark.optimizer.warmup_epochs=1
    benchmark.optimizer.warmup_factor=0.1 benchmark.optimizer.decay=polynomial
    benchmark.optimizer.power=2 benchmark.optimizer.decay_steps=10 benchmark.optimizer.end_lr=0
    benchmark.deepspeed.zero=3 benchmark.deepspeed.precision=bf16 benchmark.deepspeed.accumulation=2
    benchmark.deepspeed.max_micro_batch=8 benchmark.deepspeed.partitioned=true
    benchmark.deepspeed.recompute=true benchmark.deepspeed.offload=all
    benchmark.deepspeed.tensor_parallel=1 benchmark.deepspeed.expert_parallel=1
    benchmark.deepspeed.file=ds_config.json benchmark.deepspeed.extra.steps_per_print=10
  - >-
    run --config-dir configs benchmark=sources deepspeed=zero1 benchmark.data.revision=v1
  - >-
    run --config-dir configs benchmark=supplied deepspeed=zero2 benchmark.data.folder=/data/corpus
  - >-
    run --config-dir configs benchmark=llama31_405b benchmark.ruleset=5.1
    'benchmark.command.run=bash run.sh' benchmark.command.per=node benchmark.command.workdir=.
    benchmark.command.env.A=1 benchmark.command.env_file=configs/variables.sh
    benchmark.command.seed_variable=RUN_SEED benchmark.command.time_limit_s=60
    benchmark.command.linger_s=5 benchmark.hyperparameters.global_batch_size=1152
  - >-
    run launcher=slurm launcher.partition=gpu launcher.account=ours launcher.qos=high
    launcher.time=8:00:00 launcher.constraint=h100 launcher.nodelist=n1 launcher.exclude=n2
    launcher.gpus_per_node=8 launcher.gpu_type=h100 launcher.exclusive=false launcher.cpus_per_node=8
    launcher.memory=64G launcher.sbatch=--switches=1 launcher.srun=--mpi=pmix
    'launcher.setup=module load cuda' launcher.python=python3 launcher.array=true
    launcher.requeue=false launcher.ray=false
  - >-
    run launcher=pyxis launcher.container.runtime=pyxis launcher.container.image=/images/train.sqsh
    launcher.container.mounts=[/datasets:/datasets] launcher.container.flags=--container-writable
  - run launcher=apptainer launcher.container.image=/images/train.sif
  - run launcher=ray_on_slurm
  - run launcher=kuberay
  - >-
    run launcher=ray launcher.address=auto launcher.gpus_per_node=8 launcher.cpus_per_node=16
    launcher.resources.fast=1 launcher.placement_s=60
  - >-
    run launcher=slurm launcher.gpus_per_node=8 procs_per_node=2
    benchmark=llama_tiny,gpt_oss_tiny,deepseek_tiny,lora_tiny,dlrm_tiny,rgat_tiny,retinanet_tiny,flux_tiny,llama_1b,llama_190m
  - >-
    net net.collectives=all_reduce,all_gather,reduce_scatter,all_to_all,broadcast,send_receive
    net.sizes=4M,1g net.min_size=1K net.factor=2 net.max_size=4MiB net.warmups=1 net.iterations=1000
    net.budget_s=1 net.pairs=false net.pair_rounds=3 net.pair_size=4MB net.slow=0.5
    "launcher.env.NCCL_IB_HCA='mlx5_0,mlx5_1'"
  - >-
    scale procs_per_node=1,2 scale.kind=weak scale.quick=true scale.profile_s=2 scale.predict=3,6
    scale.bandwidths=400Gbit,12.5GB/s scale.worth=1.5
  - >-
    infer system=endpoint name=ours preset=llama3.1-8b scenario=interactive limit.latency_ms=null
    limit.ttft_ms=300 limit.tpot_ms=30 limit.percentile=95 qps=10 duration_s=60 seed=1
    compliance=false accuracy.target=99.9 accuracy.metric=exact accuracy.reference_score=0.81
    traffic.samples=16 traffic.prompt_tokens=[32,512] traffic.output_tokens=8 price.hourly=2.5
    price.utilisation=0.5 price.target_qps=500 price.sell_per_request=0.01
    system.url=http://gpu1:8000/v1 system.api=completions system.api_key_env=MY_KEY
    system.extra.ignore_eos=true system.concurrency=8 system.timeout_s=10 system.agreement=0.9
    launcher=local device=cpu out=out tracking=off experiment=ours
  - >-
    infer system=language system.model=my_model system.dtype=bfloat16 system.threads=1
    system.reference.model=other system.max_batch=8 system.max_wait_ms=5 system.workers=2
    system.loaded_samples=8 traffic.data=prompts.csv traffic.trace=trace.csv traffic.trace_unit=ms
    traffic.trace_speed=2 price.sell_per_million_tokens=1
  - infer system=endpoint 'system.serve=vllm serve MODEL --port {port}' scenario=offline
  - infer system=embedding scenario=multi_stream samples_per_query=4 accuracy.reference_run=served
  - infer system=vision scenario=single_stream
  - infer system=speech scenario=server

# These must be among the bundled config files.
files:
  benchmark:
    [llama31_8b, llama31_405b, llama2_70b_lora, gpt_oss_20b, deepseekv3_671b, dlrm_dcnv2, rgat,
     retinanet, flux1]
  preset:
    [llama3.1-8b, llama2-70b, llama3.1-405b, mixtral-8x7b, deepseek-r1, gpt-oss-120b, resnet50,
     retinanet, bert, dlrm-v2, stable-diffusion-xl]

# These must import, with these attributes.
imports:
  trainbench:Clock: [start, stops_at, log, give_up]
  trainbench.api: [run, audit, compare, BadInput, TrainbenchError]
  trainbench.audit: [audit]
  trainbench.data.text: [join_members]
  trainbench.inference.samples: [Sample]
  trainbench.workloads: [Batch, Indices, Splits]
  trainbench.workloads:Workload:
    [model, synthetic, open, loss, evaluate, quality, load, save, hyperparameters, flops_per_sample,
     tokens_per_sample, compiled_parts, recompute, after_step, sharded_parameters, divisible,
     partitions, exact, in_order, steady_shapes, read_ahead]
  trainbench.workloads.partitions: [whole]

# The files that the commands under `keys` name.
inputs:
  ds_config.json: '{"train_batch_size": "auto"}'
  prompts.csv: "prompt,answer\nOne?,1\nTwo?,2\n"
  trace.csv: "timestamp\n0\n100\n200\n"
  configs/variables.sh: "DGXNNODES=1\n"
  configs/benchmark/llama31_405b.yaml: "{ruleset: 5.1.0, command: {run: 'true'}}"
  configs/benchmark/base.yaml: |
    workload: {_target_: trainbench.workloads.llama.Llama}
    target: {value: 1, direction: min}
    eval_every: 8
    max_steps: 10
    runs: 3
    global_batch_size: 8
  configs/benchmark/sources.yaml: |
    defaults: [base, _self_]
    data:
      name: my_corpus
      sources:
        - file: corpus.tar.gz
          sha256: &hash 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
          url: https://example.org/corpus.deb
          path: corpus.tar.gz
          in_deb: usr/share/corpus.tar.gz
          members: "*.txt"
        - {file: more.gz, sha256: *hash, package: more, gunzipped: true}
      prepare: {_target_: trainbench.data.text.join_members, pattern: "*.txt"}
      prepared: {tokens.bin: *hash}
  configs/benchmark/supplied.yaml: |
    defaults: [base, _self_]
    data:
      name: our_corpus
      supplied:
        - {what: The corpus, how: Ask for a copy., files: ["shards/*.bin", index.json]}
