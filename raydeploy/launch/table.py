"""The flags of SGLang and vLLM, and what each means here. `rules()` explains the notation.

Our own flags are looked up first, then exact names, then patterns from the top down. So a new setting takes over its
flag as soon as it is declared, and its row here can be deleted.
"""

from raydeploy.launch.rules import Alias, Expand, Ignore, Refuse, SameAs, rules

VALUE_ALIASES: dict[str, dict[str, str | None]] = {
    "--dtype": {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"},
    "--kv-cache-dtype": {"fp8": "fp8_e4m3"} | dict.fromkeys(("bf16", "bfloat16", "float16")),
    "--context-length": {"-1": None, "auto": None},
    "--load-format": dict.fromkeys(("hf", "pt", "*safetensors", "runai_streamer", "instanttensor"), "auto"),
    "--quantization": {
        "*awq*": "awq",
        "*gptq*": "gptq",
        "modelopt_*": "modelopt",
        "compressed_tensors": "compressed-tensors",
        "*_fp8": "fp8",
        # These name a kernel, or nothing, and leave the format to the checkpoint.
        **dict.fromkeys(("auto", "none", "marlin", "moe_wna16")),
    },
    "--attention-backend": {"triton_attn": "triton"},
    "--speculative-algorithm": {"*_mtp": "mtp", "ngram_gpu": "ngram"},
}
"""For flags that we have too: our value for a peer's value or pattern. `None` asks for our default."""

IGNORE_OTHER_VALUES = ("--attention-backend",)
"""Our flags for which a value that is not among our choices, such as `flashinfer`, is ignored with a notice."""

ALIASES = [
    # The layout. layout.py finishes the rows that mean something else in vLLM.
    *rules(Alias("--tp-size"), both="--tensor-parallel-size=", vllm="-tp="),
    *rules(Alias("--dp-size"), both="--data-parallel-size=", vllm="-dp="),
    *rules(Alias("--attn-dp-size"), sglang="--attention-data-parallel-size="),
    *rules(Alias("--ep-size"), sglang="--ep= --expert-parallel-size="),
    *rules(Alias("--ep-size", {"": "1"}), sglang="--enable-ep-moe", vllm="--enable-expert-parallel -ep"),
    *rules(Alias("--max-running-requests"), vllm="--max-num-seqs="),
    *rules(Alias("--min-api-replicas"), vllm="--api-server-count= -asc="),
    # The model
    *rules(Alias("--context-length"), vllm="--max-model-len="),
    *rules(Alias("--hf-overrides"), sglang="--json-model-override-args="),
    *rules(Alias("--hf-overrides.rope_scaling"), vllm="--rope-scaling="),
    *rules(Alias("--hf-overrides.rope_theta"), vllm="--rope-theta="),
    *rules(Alias("--quantization"), vllm="-q="),
    *rules(Alias("--seed"), sglang="--random-seed="),
    *rules(Alias("--generation-config", {"model": "auto", "openai": "none"}), sglang="--sampling-defaults="),
    *rules(Alias("--override-generation-config"), sglang="--preferred-sampling-params="),
    # Memory and scheduling
    *rules(Alias("--mem-fraction-static"), vllm="--gpu-memory-utilization= --device-memory-utilization="),
    *rules(
        Alias("--swa-full-tokens-ratio", {"": "1"}),
        sglang="--disable-hybrid-swa-memory",
        vllm="--disable-hybrid-kv-cache-manager",
    ),
    *rules(Alias("--page-size"), vllm="--block-size="),
    *rules(Alias("--chunked-prefill-size"), vllm="--max-num-batched-tokens="),
    *rules(Alias("--chunked-prefill-size", {"": "-1"}), vllm="--no-enable-chunked-prefill"),
    *rules(Alias("--disable-radix-cache"), vllm="--no-enable-prefix-caching"),
    *rules(Alias("--disable-cuda-graph"), sglang="--disable-decode-cuda-graph", vllm="--enforce-eager"),
    *rules(
        Alias(
            "--enable-priority-scheduling",
            {"priority": "", "fcfs": None},
            also=("--schedule-low-priority-values-first",),
        ),
        vllm="--scheduling-policy=",
    ),
    # `vllm run-batch`
    *rules(Alias("--input-file"), vllm="-i="),
    *rules(Alias("--output-file"), vllm="-o="),
    # Speculation
    *rules(Expand(), vllm="--speculative-config= --structured-outputs-config="),
    *rules(Alias("--speculative-config"), vllm="-sc="),
    *rules(Alias("--speculative-algorithm"), vllm="--speculative-config.method= --spec-method="),
    *rules(
        Alias("--speculative-draft-model-path"), vllm="--speculative-config.model= --spec-model= --speculative-model="
    ),
    *rules(
        Alias("--speculative-num-steps"),
        sglang="--speculative-dspark-block-size=",
        vllm="--speculative-config.num_speculative_tokens= --spec-tokens= --num-speculative-tokens=",
    ),
    *rules(Alias("--speculative-num-draft-tokens"), sglang="--speculative-dflash-block-size="),
    *rules(Alias("--reasoning-parser"), vllm="--structured-outputs-config.reasoning_parser="),
]

REFUSED = [
    *rules(
        SameAs("model", "the tokenizer is read from the model's folder; copy its files there"),
        sglang="--tokenizer-path=",
        vllm="--tokenizer= --hf-config-path=",
    ),
    *rules(SameAs("revision", "the tokenizer is read at --revision; use that flag"), vllm="--tokenizer-revision="),
    *rules(
        Refuse("the checkpoint's Hugging Face tokenizer and config are always used; drop the flag", ("auto", "hf")),
        both="--tokenizer-mode= --skip-tokenizer-init",
        sglang="--model-config-parser= --decrypted-*",
        vllm="--config-format= --tokens-only",
    ),
    *rules(
        Refuse("serve a quantised checkpoint, whose config gives its format, or use --quantization fp8"),
        sglang="""
            --quantization-param-path= --quantize-and-serve --modelopt-* --torchao-config= --rl-quant-profile=
            --speculative-draft-model-quantization= --enable-quant-communications
        """,
        vllm="--quantization-config= --speculative-config.*quantization",
    ),
    *rules(
        Refuse("every layer has --kv-cache-dtype, with the checkpoint's scales; drop the flag", ("auto",)),
        sglang="--speculative-draft-kv-cache-dtype= --prefill-kv-cache-dequant-dtype=",
        vllm="--calculate-kv-scales --kv-cache-dtype-skip-layers=... --speculative-config.kv_cache_dtype=",
    ),
    *rules(
        Refuse("there is no pipeline parallelism; multiply --tp-size by this number instead", ("1",)),
        both="--pipeline-parallel-size=",
        sglang="--pp-size=",
        vllm="-pp=",
    ),
    *rules(
        Refuse("there is no context or sequence parallelism; use --tp-size or DP attention", ("1",)),
        both="--decode-context-parallel-size= --dcp-* --cp-*",
        sglang="""
            --attn-cp-size= --attention-context-parallel-size= --enable-prefill-cp --enable-cp-decode-attn-tp
            --enable-kv-cache-sharding --moe-dp-size= --moe-data-parallel-size= --*dwdp-size --*layernorm-sp*
        """,
        vllm="-dcp= -pcp= --prefill-context-parallel-size= --enable-hc-sp",
    ),
    *rules(
        Refuse("join the nodes into a Ray cluster, then run one command with --address", ("1",)),
        both="--nnodes=",
        vllm="-n=",
    ),
    *rules(
        Refuse("join the nodes into a Ray cluster, then run one command with --address", ("0",)),
        both="--node-rank=",
        sglang="--dist-init-addr= --nccl-init-addr= --gated-launch-port=",
        vllm="""
            -r= --master-addr= --master-port= --headless* --data-parallel-rank= -dpn= --data-parallel-start-rank= -dpr=
            --data-parallel-size-local= -dpl= --data-parallel-address= -dpa= --data-parallel-*-lb -dph -dpe -dpm
        """,
    ),
    *rules(
        Refuse("choose the GPUs with CUDA_VISIBLE_DEVICES", ("0",)),
        sglang="--base-gpu-id= --gpu-id-step=",
        vllm="--device-ids=...",
    ),
    *rules(Refuse("set the environment variable HF_HUB_CACHE instead"), both="--download-dir="),
    *rules(Refuse("set the environment variable HF_TOKEN instead"), vllm="--hf-token="),
    *rules(
        Refuse("size the KV cache in tokens, with --max-total-tokens"),
        vllm="--kv-cache-memory-bytes= --num-gpu-blocks-override=",
    ),
    *rules(
        Refuse("limit the queue with --max-queued-requests, and the batch with --max-running-requests"),
        sglang="--max-running-requests-cap=",
        vllm="--max-num-queued-* --max-num-active-seqs=",
    ),
    *rules(Refuse("LoRA adapters are not supported; merge the adapter into the model"), both="--*lora*"),
    *rules(
        Refuse("weights and KV cache stay on the GPU; drop the flag, and raise --tp-size for more memory", ("0",)),
        both="--cpu-offload-* --offload-*",
        sglang="""
            --enable-hierarchical-cache --*hicache* --*lmcache* --*flexkv* --*unified-cache-external-linker*
            --enable-linker-mla-dedup --*paged-experts* --kt-* --ple-offload-*
        """,
        vllm="--kv-offloading-*",
    ),
    *rules(
        Refuse("prefill and decode run in the same engine; start one server, without the flag", ("null",)),
        sglang="""
            --disaggregation-* --decoupled-spec-* --enable-pd-role-switch --encoder-only --language-only
            --encoder-*urls --encoder-bootstrap-port= --enable-adaptive-dispatch-to-encoder
        """,
        vllm="--kv-transfer-config* --ec-* --mm-encoder-only --enable-scale-out",
    ),
    *rules(
        Refuse("no KV events are published; requests are routed by conversation inside the server, so drop the flag"),
        both="--kv-events-config*",
        sglang="--load-publish-endpoint=",
    ),
    *rules(
        Refuse("the ranks of an engine are fixed; scale whole engines with --max-engines"),
        both="--*elastic-e*",
        sglang="--ep-join-* --max-ep-size=",
    ),
    *rules(
        Refuse("the server speaks plain HTTP on a TCP port; put a reverse proxy in front of it"),
        both="--ssl-* --enable-ssl-refresh --grpc*",
        sglang="--*http2* --sidecar*",
        vllm="--uds= --middleware=",
    ),
    *rules(
        Refuse("set route_prefix in a Serve config instead"),
        sglang="--fastapi-root-path=",
        vllm="--root-path=",
    ),
    *rules(
        Refuse("--allowed-origins is the only CORS setting; drop the flag", ('["*"]',)),
        vllm="--allow-credentials --allowed-methods= --allowed-headers=",
    ),
    *rules(Refuse("/docs is always served; protect it with --api-key"), vllm="--disable-fastapi-docs"),
    *rules(
        Refuse("only text generation is served; use another server for this model", ("auto", "generate", "none")),
        sglang="--is-embedding --disable-normalize-embedding --enable-mis --prefill-only-* --dllm-* --asr-*",
        vllm="""
            --runner= --task= --convert= --pooler-config* --diffusion-config* -dc= --enable-prompt-embeds
            --enable-mm-embeds --enable-flash-late-interaction
        """,
    ),
    *rules(
        Refuse("the models that this flag configures are not supported; see docs/models.md"),
        both="--engram-config*",
        sglang="""
            --nsa-* --dsa-* --dsv4-* --enable-dsa-* --*indexer* --*hisparse* --hierarchical-sparse-* --*hi-engram*
            --inkling2-* --training-free-loop=
        """,
        vllm="--cohere-*",
    ),
    *rules(
        Refuse("plugins and custom code are not loaded; drop the flag", ("auto", "vllm", "sglang")),
        both="--model-impl= --tool-server=",
        sglang="--enable-custom-logit-processor --custom-* --forward-hooks= --stat-loggers=",
        vllm="""
            --logits-processors=... --*-plugin --worker-cls= --worker-extension-cls= --scheduler-cls=
            --model-class-overrides= --additional-config*
        """,
    ),
    *rules(
        Refuse("weights load from a folder or from Hugging Face; for new ones, use /update_weights_from_disk"),
        sglang="""
            --remote-instance-* --modelexpress-config= --weight-cache-* --checkpoint-engine-* --enable-memory-saver
            --enable-*weights-cpu-backup --model-checksum= --delete-ckpt-after-loading --weight-version=
            --enable-prefill-weight-versions
        """,
        vllm="--weight-transfer-config* --enable-sleep-mode --sleep-mode-* --sleep-preserve-parameter-names=...",
    ),
    *rules(
        Refuse("drafts are always verified exactly, so they never change the text; drop the flag", ("1", "1.0")),
        sglang="--speculative-accept-threshold-*",
        vllm="--speculative-config.synthetic_* --speculative-config.fly_*",
    ),
    *rules(
        Refuse("drafts are always verified exactly; drop the key", ("standard", "block")),
        vllm="--speculative-config.rejection_sample_method=",
    ),
    *rules(
        Refuse("download that version of the draft, and give its folder as the draft model", ("main",)),
        sglang="--speculative-draft-model-revision=",
        vllm="--speculative-config.revision= --speculative-config.subfolder=",
    ),
    *rules(
        Refuse("this kind of draft is not supported; see docs/speculation.md", ("false",)),
        sglang="--enable-multi-layer-eagle --speculative-domino-* --speculative-dfly-*",
        vllm="""
            --speculative-config.parallel_drafting= --speculative-config.xpress_*
            --speculative-config.speculator_options=
        """,
    ),
    *rules(
        Refuse("send chat_template_kwargs with each request, or set the default in a --chat-template"),
        both="--default-chat-template-kwargs*",
    ),
    *rules(
        Refuse("the server has one chat template; give it with --chat-template"),
        both="--trust-request-chat-template",
        sglang="--hf-chat-template-name= --completion-template=",
    ),
    *rules(
        Refuse("in float32 a request's tokens do not depend on its batch; use --dtype float32"),
        sglang="--enable-deterministic-inference --rl-on-policy-target= --enable-fp32-lm-head",
    ),
    *rules(
        Refuse("ask for usage in each request, with stream_options.include_usage"),
        sglang="--stream-response-default-include-usage",
        vllm="--enable-force-include-usage",
    ),
    *rules(
        Refuse("nothing is stored between requests; send the whole conversation each time"),
        sglang="--enable-response-store --enable-streaming-session --enable-session-radix-cache",
    ),
    *rules(
        Refuse(
            "it would change the replies, and is not supported; drop it if the replies of docs/api.md will do",
            ("assistant", "raw_logprobs", "false"),
        ),
        both="--watermark-config* --enable-return-*",
        sglang="""
            --enable-watermark --watermark-algorithm= --return-*hidden-state* --return-input-ids --return-output-ids
            --sampling-mask-max-tokens= --allow-auto-truncate --incremental-streaming-output --stream-output
            --enable-strict-thinking --constrained-json-* --default-priority-value= --abort-on-priority-when-disabled
        """,
        vllm="""
            --return-sampling-mask --return-tokens-as-token-ids --logprobs-mode= --masked-token-ids=...
            --disable-sliding-window --response-role= --reasoning-effort-map= --reasoning-config* --tool-strict-level=
            --aux-output-config* --fingerprint-* --anthropic-disabled-thinking-effort= --enable-trace-replay
            --enable-per-request-metrics --max-tokenize-tokens= --structured-outputs-config.disable_any_whitespace=
            --structured-outputs-config.enable_in_reasoning=
        """,
    ),
]

IGNORED = [
    # Always on here, or never needed
    *rules(
        Ignore(),
        both="--trust-remote-code",
        sglang="--enable-metrics --enable-cache-report --enable-mixed-chunk --use-ray --file-storage-path=",
        vllm="""
            --enable-auto-tool-choice --enable-reasoning --enable-prefix-caching --enable-chunked-prefill
            --async-scheduling --enable-prompt-tokens-details --enable-server-load-tracking --code-revision=
            --exclude-tools-when-tool-choice-none --chat-template-content-format= --allow-deprecated-quantization
            --enable-fault-tolerance --fault-tolerance-config* --max-logprobs= --swap-space= --use-v2-block-manager
            --enable-tokenizer-info-endpoint --enable-offline-docs --enable-request-id-headers --shutdown-timeout=
            --fail-on-environ-validation --sse-keep-alive-interval= --watchdog-config*
        """,
    ),
    # Images, audio and video. A request that holds them is refused.
    *rules(
        Ignore(),
        both="--language-model-only --mm-* --limit-mm-* --*-mm-* --*media*",
        sglang="""
            --enable-multimodal --disable-multimodal --disable-fast-image-processor --enable-token-space-processor
            --enable-precise-embedding-interpolation
        """,
        vllm="--video-pruning-* --encoder-cache-size=",
    ),
    # Kernels, compilation and CUDA graphs
    *rules(
        Ignore(),
        both="--*-backend --*flashinfer* --mamba-* --enable-mamba-* --*replayssm* --*swa-bounded-replay",
        sglang="""
            --cuda-graph-* --context-bucket=... --disable-prefill-cuda-graph --disable-cuda-graph-padding
            --*piecewise-cuda-graph* --enable-profile-cuda-graph --debug-cuda-graph --enable-cudagraph-gc
            --enable-torch-compile --enable-torch-compile-debug-mode --torch-compile-max-bs= --triton-attention-*
            --enable-lean-attention --enable-nvidia-megakernel --enable-amd-monokernel --enable-flashmla-*
            --enable-fused-* --enable-tf32-matmul --*int8-mamba-* --*shared-experts-fusion --*w4a4-mxfp4-megamoe
            --moe-ascend-ops-config= --mlx-enable-sampling --disable-outlines-disk-cache
        """,
        vllm="""
            --compilation-config* -cc* -O* --optimization-level= --performance-mode= --attention-config* -ac=
            --kernel-config* --cudagraph-* --max-cudagraph-capture-size= --max-seq-len-to-capture= --ir-op-priority*
            --monokernel= --use-fp64-gumbel --disable-cascade-attn --enable-batch-sharded-sampling
            --structured-outputs-config.backend= --structured-outputs-config.disable_fallback=
        """,
    ),
    # Communication between ranks, and the placement of experts
    *rules(
        Ignore(),
        both="--disable-custom-all-reduce --enable-eplb --eplb-* --numa-*",
        sglang="""
            --enable-symm-mem --enable-torch-symm-mem --enable-nccl-nvls --enable-mscclpp --pre-warm-nccl --nccl-port=
            --dist-timeout= --enable-p2p-check --*allreduce-fusion* --boundary-reduction= --enable-scattered-sconv
            --deepep-* --fuseep-mode= --mooncake-ib-device= --ep-num-redundant-experts= --ep-dispatch-algorithm=
            --init-expert-location= --expert-distribution-* --expert-balancedness-* --enable-waterfill
            --enable-two-batch-overlap --enable-single-batch-overlap --tbo-* --moe-dense-tp-size= --enable-dp-lm-head
            --enable-dp-attention-local-control-broadcast --enable-tp-lm-head-all-to-all --lm-head-vp-size=
            --*-attn-tp* --shared-experts-tp-size= --load-balance-method= --pp-max-micro-batch-size=
            --pp-async-batch-depth= --engine-info-bootstrap-port=
        """,
        vllm="""
            --distributed-executor-backend= --*distributed-timeout-seconds --data-parallel-backend= -dpb=
            --data-parallel-rpc-port= -dpp= --data-parallel-coordinator-* --data-parallel-supervisor-port=
            --dp-supervisor-* --dp-sync-interval= --disable-nccl-for-dp-synchronization --enable-nccl-comm-suspend
            --enable-dbo --dbo-* --ubatch-size= --expert-placement-strategy= --enable-ep-weight-filter
            --enable-shm-tensor-arena --pp-microbatch-min-tokens=
        """,
    ),
    # Tuning of the scheduler, the cache and the processes
    *rules(
        Ignore(),
        both="--stream-interval= --prefill-*",
        sglang="""
            --schedule-policy= --schedule-conservativeness= --max-prefill-tokens= --enable-dynamic-chunking
            --shortest-prefill-aging-factor= --*uniboost* --disable-priority-preemption --retraction-policy=
            --priority-scheduling-preemption-threshold= --disable-overlap-schedule --num-continuous-decode-steps=
            --scheduler-recv-interval= --enable-prefill-delayer --min-free-slots-delay= --optimistic-prefill-attempts=
            --num-reserved-decode-tokens= --radix-eviction-* --disable-chunked-prefix-cache --strip-thinking-cache
            --enable-page-major-kv-layout --enable-unified-memory --c128-page-size= --swa-*
            --max-mamba-cache-size= --hybrid-cache-checkpoints-level= --*tokenizer-worker-num --*tokenizer-batch-*
            --enable-dynamic-batch-tokenizer --batch-notify-size= --enable-http-worker-reuseport --sleep-on-idle
            --gc-* --soft-watchdog-timeout= --skip-server-warmup --warmups=
        """,
        vllm="""
            --max-num-scheduled-tokens= --max-num-partial-prefills= --max-long-partial-prefills= --long-prefill-*
            --max-*kv-loads* --scheduler-reserve-full-isl --watermark= --cache-aware-admission-* --num-scheduler-steps=
            --async-scheduling-depth= --prefix-caching-hash-algo= --prefix-cache-retention-interval=
            --prefix-match-unit= --kv-sharing-fast-prefill --enable-cumem-allocator
            --enable-extensible-kv-cache --renderer-num-workers= --disable-frontend-multiprocessing
        """,
    ),
    # Tuning of drafts, which changes their speed and never the text
    *rules(
        Ignore(),
        sglang="""
            --speculative-ngram-* --speculative-token-map= --speculative-attention-mode= --speculative-adaptive-config=
            --speculative-use-rejection-sampling --speculative-use-block-verification --speculative-draft-load-format=
            --speculative-draft-window-size= --speculative-draft-sink-size= --speculative-dspark-*
        """,
        vllm="""
            --speculative-config.draft_* --speculative-config.prompt_lookup_* --speculative-config.*_backend
            --speculative-config.suffix_decoding_* --speculative-config.disable_* --speculative-config.enforce_eager=
            --speculative-config.max_model_len= --speculative-config.code_revision=
            --speculative-config.use_local_argmax_reduction= --speculative-config.enable_adaptive_verification=
            --speculative-config.num_speculative_tokens_per_batch_size=
            --speculative-config.index_share_for_mtp_iteration= --speculative-config.prefill_context_kv_only=
            --speculative-draft-tensor-parallel-size= --ngram-prompt-lookup-* --speculative-config.dspark_*
        """,
    ),
    # How fast the weights load
    *rules(
        Ignore(),
        both="--model-loader-extra-config* --checkpoint-prepare-on-startup",
        sglang="--weight-loader-* --startup-weight-load-mode=",
        vllm="""
            --safetensors-* --shuffle-safetensors-files --ignore-patterns=... --use-tqdm-on-load --pt-load-map-location=
            --max-parallel-loading-workers=
        """,
    ),
    # Logs, metrics, traces and debugging
    *rules(
        Ignore(),
        both="--log-level= --log-* --*-log-* --*-logging* --*metric* --*buckets --otlp-* --*nvtx*",
        sglang="""
            --log-requests --bucket-* --enable-trace --trace-modules= --spec-trace-dir= --show-time-cost --kv-canary*
            --crash-dump-folder= --debug-tensor-* --msprobe-dump-config= --load-snapshot-publish-interval=
        """,
        vllm="""
            --disable-log-requests --enable-log-requests --disable-log-stats --disable-uvicorn-access-log
            --logging-config* --collect-detailed-traces=... --jit-monitor-* --profiler-config* --ray-workers-use-nsight
        """,
    ),
]

TABLE = [*ALIASES, *REFUSED, *IGNORED]
