"""The flags of vLLM 0.35 and SGLang 1.0, and older ones that recipes still have: what each means here."""

RENAMED = {
    "-tp": "--tp",
    "--tp-size": "--tp",
    "--tensor-parallel-size": "--tp",
    "-dp": "--dp",
    "--dp-size": "--dp",
    "--data-parallel-size": "--dp",
    "--ep-size": "--ep",
    "--expert-parallel-size": "--ep",
    "-ep": "--enable-expert-parallel",
    "--moe-dense-tp-size": "--dense-tp",
    "--ep-num-redundant-experts": "--redundant-experts",
    "--enable-two-batch-overlap": "--two-batch-overlap",
    "--enable-dbo": "--two-batch-overlap",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "--nccl-init-addr": "--dist-init-addr",
    "--nccl-init": "--dist-init-addr",
    "--context-length": "--max-model-len",
    "--max-num-seqs": "--max-running",
    "--max-num-batched-tokens": "--max-step-tokens",
    "--max-total-tokens": "--kv-tokens",
    "--block-size": "--page-size",
    "--kv-cache-dtype": "--kv-dtype",
    "--gpu-memory-utilization": "--memory-fraction",
    "--device-memory-utilization": "--memory-fraction",
    "-q": "--quantization",
    "--tokenizer-path": "--tokenizer",
    "--json-model-override-args": "--hf-overrides",
    "--watchdog-timeout": "--step-timeout",
    "--dist-timeout": "--start-timeout",
    "--distributed-timeout-seconds": "--start-timeout",
    "--shutdown-timeout": "--drain-timeout",
    "--enable-deterministic-inference": "--deterministic",
    "--enable-return-routed-experts": "--return-routed-experts",
    "--enforce-eager": "--no-cuda-graphs",
    "--disable-cuda-graph": "--no-cuda-graphs",
    "--disable-decode-cuda-graph": "--no-cuda-graphs",
    "--disable-radix-cache": "--no-prefix-cache",
    "--no-enable-prefix-caching": "--no-prefix-cache",
    "--log-requests": "--log-text",
    "--enable-log-outputs": "--log-text",
    "--host": "--http-host",
    "--port": "--http-port",
}
# Their other names for flags of theirs.
SHORT_FORMS = {
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-pp": "--pipeline-parallel-size",
    "--pp": "--pipeline-parallel-size",
    "--pp-size": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "--dcp-size": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpr": "--data-parallel-start-rank",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-asc": "--api-server-count",
    "-O": "--optimization-level",
    "--attention-data-parallel-size": "--attn-dp-size",
    "--speculative-algo": "--speculative-algorithm",
    "--mem-frac": "--mem-fraction-static",
    "--mem-fraction": "--mem-fraction-static",
}
# Their values for our options.
SYNONYMS = {
    "dtype": {"half": "float16", "float": "float32"},
    "load_format": dict.fromkeys(("safetensors", "fastsafetensors"), "auto"),
}
QUANTIZATIONS = {"moe_wna16": "awq", "modelopt_fp4": "modelopt", "modelopt_fp8": "modelopt"}  # to a quant_method
FP8_CACHES = ("fp8_e4m3", "fp8_e5m2")
WIDE_CACHES = ("bf16", "bfloat16", "float16")

# Accepted with a notice, since none changes an answer. `--flag=` takes any value, `--flag=a|b` one of those, and
# `--flag=...` several. A switch that starts with `--enable` also has its `--no-` form.
NEEDLESS = {
    "the formats of tool calls and thinking are read from the chat template": """
        --enable-auto-tool-choice --tool-call-parser= --reasoning-parser= --chat-template-content-format=auto|string
    """,
    "prompts are always chunked, up to --max-step-tokens, and share their steps with decoding": """
        --enable-chunked-prefill --enable-mixed-chunk --max-prefill-tokens=
    """,
    "scheduling always overlaps the GPU, and goes by priority (lower first), caller and arrival": """
        --async-scheduling --no-async-scheduling --disable-overlap-schedule --scheduling-policy=fcfs|priority
        --schedule-policy=fcfs|lpm --schedule-conservativeness= --scheduler-recv-interval=
        --num-continuous-decode-steps= --schedule-low-priority-values-first
    """,
    "there is one set of kernels; see --collectives": """
        --attention-backend= --attention-config= --prefill-attention-backend= --decode-attention-backend=
        --sampling-backend= --moe-backend= --moe-runner-backend= --linear-backend= --fp8-gemm-backend=
        --kernel-config= --enable-flashinfer-autotune --disable-flashinfer-autotune --enable-symm-mem
        --enable-nccl-nvls --enable-flashinfer-allreduce-fusion --enable-p2p-check
        --enforce-disable-flashinfer-allreduce-fusion --flashinfer-allreduce-fusion-backend= --enable-dp-lm-head
        --disable-shared-experts-fusion --deepep-mode= --enable-ep-weight-filter --model-impl=auto|vllm|sglang
        --dsa-prefill-backend= --dsa-decode-backend= --dsa-topk-backend= --enable-aiter-allreduce-fusion
        --enable-amd-monokernel
    """,
    "CUDA graphs are captured for up to --max-running requests, and torch.compile is not used": """
        --compilation-config= --optimization-level= --performance-mode= --enable-torch-compile --torch-compile-max-bs=
        --cuda-graph-max-bs= --cuda-graph-max-bs-decode= --cuda-graph-max-bs-prefill= --cuda-graph-bs=...
        --cuda-graph-bs-decode=... --cudagraph-capture-sizes=... --max-cudagraph-capture-size=
        --disable-prefill-cuda-graph --cuda-graph-backend-prefill=
    """,
    "structured output is always on, through llguidance": "--grammar-backend=xgrammar|llguidance|outlines",
    "metrics, request ids, cached tokens and a log line for each request are always on; see --log-level": """
        --enable-metrics --enable-cache-report --enable-prompt-tokens-details --enable-request-id-headers
        --enable-log-requests --disable-log-requests --disable-log-stats --disable-uvicorn-access-log
        --uvicorn-log-level= --log-level-http= --decode-log-interval=
    """,
    "only text is served, and no vision encoder is loaded": """
        --language-model-only --mm-encoder-tp-mode= --mm-processor-cache-gb= --mm-processor-cache-type=
    """,
    "each step's tokens are streamed as they come": "--stream-interval=",
    "a seed belongs to a request": "--seed= --random-seed=",
    "sleep and wake are methods of the SDK, with --allow-admin": "--enable-sleep-mode --enable-memory-saver",
    "each node runs `latentserve serve`, and starts its own processes": """
        --distributed-executor-backend=mp|uni --data-parallel-backend=mp --api-server-count= --tokenizer-worker-num=
    """,
    "that is the default": """
        --tokenizer-mode=auto|hf|deepseek_v32 --generation-config=auto --sampling-defaults=model --runner=auto|generate
        --pipeline-parallel-size=1 --decode-context-parallel-size=1 --prefill-context-parallel-size=1
        --speculative-eagle-topk=1 --cpu-offload-gb=0 --swap-space=0 --sleep-on-idle
    """,
}

# What to use for any other flag, by a pattern of its name. The first that fits counts.
MTP_ONLY = "only the checkpoint's own MTP layer can draft, in a chain; use --draft-tokens K"
LACKING = {
    r"pipeline-parallel|^--pp-": "there is no pipeline parallelism; use --tp or --dp over all GPUs, with --nnodes",
    r"context-parallel|-d?cp\b": "there is no context parallelism; --dp also avoids copies of the KV cache",
    r"spec(ulative)?-": MTP_ONLY,
    r"lora": "there are no adapters; merge one into the weights",
    r"disaggregation|kv-transfer": "prefill and decode share one engine; leave it out",
    r"offload|hicache|hierarchical|lmcache|swap-space": "weights and KV cache stay on the GPUs; see --kv-dtype fp8",
    r"eplb": "use --redundant-experts, and call `rebalance_experts()` in the SDK",
    r"[dt]bo\b|batch-overlap": "there are only --two-batch-overlap and its threshold, --overlap-min-tokens",
    r"executor-backend|data-parallel-|ray\b": "start `latentserve serve` on each node, with --nnodes and --node-rank",
    r"ssl|allowed-(origins|methods|headers)|allow-credentials|root-path|middleware|--uds": "use a reverse proxy",
    r"logits?-processor": "no custom code runs; requests have logit_bias, bad_words and a thinking budget",
    r"generation-config|sampling-(defaults|params)": "HTTP takes its defaults from generation_config.json; edit that",
    r"chat-template-kwargs": "send chat_template_kwargs with each request, or use --chat-template",
    r"priority": "`priority` always counts, and lower is more urgent, which is not SGLang's order; leave it out",
    r"queued": "use --max-queue, which is for each caller",
    r"kv-cache-memory|num-gpu-blocks": "use --kv-tokens",
    r"gpu-id|device-ids": "set CUDA_VISIBLE_DEVICES",
    r"hf-token": "set HF_TOKEN",
    r"rope-(scaling|theta)": "use --hf-overrides",
    r"auto-truncate": "send truncate_prompt_tokens with a request",
    r"max-logprobs": "a request may ask for up to 128; leave it out",
    r"-mm-|multimodal|media|embedding|pooler|runner$|--task": "only text is generated; leave it out",
}
