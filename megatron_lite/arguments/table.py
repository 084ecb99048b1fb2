"""Every implemented flag. --help, --config, the checks and the manual all read this table.

A row is a name, the type of its value (None for a switch) and its help. A flag fills the config
field of the same name and has that field's default, unless a fourth entry gives another; None there
means that the parser derives the value. `compat` lists Megatron's ignored and refused flags.
"""

from megatron_lite.arguments.attention import ATTENTION
from megatron_lite.arguments.dpo import DPO
from megatron_lite.arguments.extensions import USER_CODE
from megatron_lite.arguments.flag import Flag
from megatron_lite.arguments.latent_attention import LATENT_ATTENTION
from megatron_lite.arguments.layer_form import LAYER_FORM
from megatron_lite.arguments.lora import LORA
from megatron_lite.arguments.muon import MUON
from megatron_lite.arguments.pipeline_layout import LAYOUT_FLAG, PipelineLayout
from megatron_lite.arguments.planning import TARGET_GPU
from megatron_lite.arguments.rotary import POSITIONS
from megatron_lite.arguments.sharding import SHARDING
from megatron_lite.arguments.values import (
    ABOVE_ZERO,
    BATCH,
    COUNT,
    DIR,
    DURATION,
    FILE,
    FRACTION,
    LAYERS,
    NUMBER,
    PATH,
    POSITIVE,
    RANKS,
    SIZE,
    WORD,
    Choice,
    Float,
    ImportName,
    Integer,
    LayerPattern,
    SignedFloat,
    Text,
)
from megatron_lite.config import (
    BALANCING_LOSSES,
    RECOMPUTE_MODULES,
    EvalConfig,
    Fp8Config,
    PretrainConfig,
    ScheduleConfig,
    SftConfig,
)

_ROPE = "--position-embedding-type rope"
_WSD = "--lr-decay-style WSD"
_FULL = "--recompute-granularity full"
_PP = "--pipeline-model-parallel-size"
_MOE = "--num-experts"

# fmt: off
MODEL = (
    Flag("--num-layers", LAYERS, "transformer layers"),
    Flag("--hidden-size", SIZE, "width of the residual stream"),
    Flag("--num-attention-heads", SIZE, "query heads"),
    Flag("--max-position-embeddings", SIZE, "longest sequence; rows of a learned position table"),
    Flag("--ffn-hidden-size", SIZE, "MLP width (default 4 x hidden; about 8/3 x with --swiglu)"),
    Flag("--kv-channels", SIZE, "size of one head (default hidden / heads)"),
    Flag("--group-query-attention", None, "GQA: query heads share key and value heads"),
    Flag("--num-query-groups", SIZE, "key and value heads under --group-query-attention", 1),
    Flag("--normalization", Choice("LayerNorm", "RMSNorm"), "kind of norm"),
    Flag("--norm-epsilon", ABOVE_ZERO, "added to the variance"),
    Flag("--apply-layernorm-1p", None, "a norm's gain is 1 + its weight"),
    Flag("--qk-layernorm", None, "normalise each query and key head"),
    Flag("--qk-layernorm-across-heads", None, "normalise all heads together, as OLMoE does",
         needs="--qk-layernorm", ours=True),
    *ATTENTION,
    *LAYER_FORM,
    Flag("--disable-bias-linear", None, "no biases in the linear layers; GELU is then exact"),
    Flag("--add-qkv-bias", None, "keep the QKV bias under --disable-bias-linear"),
    Flag("--untie-embeddings-and-output-weights", None, "a separate output matrix"),
    Flag("--mtp-num-layers", Integer(0, 64), "multi-token prediction (MTP): also predict this many "
         "further tokens, each with a layer of its own"),
    Flag("--mtp-use-repeated-layer", None, "one MTP layer serves every depth",
         needs="--mtp-num-layers"),
    Flag("--hidden-dropout", FRACTION, "dropout after the embedding and each sublayer"),
    Flag("--attention-dropout", FRACTION, "dropout on attention probabilities"),
    Flag("--init-method-std", NUMBER, "standard deviation of the initial weights"),
    Flag("--embedding-init-method-std", NUMBER, "that of the embeddings (default the same)", None),
)

EXPERTS = (
    Flag(_MOE, Integer(0, 2**16), "experts in each sparse layer; 0 is a dense model"),
    Flag("--moe-ffn-hidden-size", SIZE, "width of one expert (default --ffn-hidden-size)", None,
         needs=_MOE),
    Flag("--moe-layer-freq", LayerPattern(), "every Nth layer has experts, from layer 0; or a 0 or "
         "1 for each layer, as in `([0]*3+[1]*9)`", 1, needs=_MOE),
    Flag("--moe-shared-expert-intermediate-size", SIZE, "width of an MLP that every token passes",
         needs=_MOE),
    Flag("--moe-shared-expert-gate", None, "multiply its output by a learned sigmoid gate",
         needs="--moe-shared-expert-intermediate-size"),
    Flag("--moe-router-topk", SIZE, "experts for each token", needs=_MOE),
    Flag("--moe-router-score-function", Choice("softmax", "sigmoid", "sqrtsoftplus"),
         "turns the router's logits into scores", needs=_MOE),
    Flag("--moe-router-pre-softmax", None, "take the softmax before the top k, not after",
         needs=_MOE),
    Flag("--moe-router-topk-scaling-factor", ABOVE_ZERO, "multiplies the weights", needs=_MOE),
    Flag("--moe-router-num-groups", SIZE, "groups of consecutive experts",
         needs="--moe-router-group-topk"),
    Flag("--moe-router-group-topk", SIZE, "groups from which a token's experts come", needs=_MOE),
    Flag("--moe-router-group-score-topk", SIZE, "a group's score is the sum of its best N experts "
         "(default top-k over group top-k; DeepSeek-V3's is 2)", needs="--moe-router-group-topk",
         ours=True),
    Flag("--moe-router-enable-expert-bias", None,
         "balance with no loss, by a bias on the choice of experts", needs=_MOE),
)

ROUTER = (
    Flag("--moe-router-load-balancing-type",
         Choice(*BALANCING_LOSSES, "sinkhorn", "none", unlisted=("quantile_balancing",)),
         "how the load is balanced; losses can be combined (default aux_loss)", nargs="+",
         needs=_MOE),
    Flag("--moe-aux-loss-coeff", NUMBER, "weight of each of those losses (default 0)", nargs="+",
         needs=_MOE),
    Flag("--moe-z-loss-coeff", NUMBER, "weight of the router's z-loss", needs=_MOE),
    Flag("--moe-router-bias-update-rate", NUMBER, "change of the expert bias in each step",
         needs="--moe-router-enable-expert-bias"),
    Flag("--moe-input-jitter-eps", FRACTION, "multiply the router's input by noise within 1 +- X",
         needs=_MOE),
    Flag("--moe-expert-capacity-factor", SignedFloat(), "in training, drop an expert's tokens "
         "beyond X times the mean; a negative X drops none", needs=_MOE),
    Flag("--moe-token-drop-policy", Choice("probs", "position"),
         "keep the tokens of most weight, or the first", needs="--moe-expert-capacity-factor"),
    Flag("--moe-router-dtype", Choice("fp32", "fp64"),
         "precision of the router's logits (default the model's)", needs=_MOE),
    Flag("--moe-router-force-load-balancing", None, "route at random, for benchmarks", needs=_MOE),
)

TRAINING = (
    Flag("--seq-length", SIZE, "tokens in a sample; in SFT, the most in a conversation"),
    Flag("--micro-batch-size", BATCH, "samples in one forward pass of one replica; in SFT, a pass "
         "packs up to this many times --seq-length tokens, and the default is 1"),
    Flag("--global-batch-size", BATCH, "samples in one update (default micro-batch size x DP)"),
    Flag("--rampup-batch-size", POSITIVE, "START INCREMENT SAMPLES: grow the batch from START to "
         "--global-batch-size over SAMPLES samples", nargs=3),
    Flag("--step-batch-size-schedule", Text("TOKENS:BATCH"),
         "batch sizes by tokens consumed, as in `0:16 2.4B:320`", nargs="+"),
    Flag("--train-iters", COUNT, "length of the whole run, in iterations"),
    Flag("--train-samples", POSITIVE, "the same, in samples"),
    Flag("--train-epochs", Float(positive=True, maximum=1e6), "the same, in epochs (default 1)",
         only=SftConfig, ours=True),
    Flag("--seed", Integer(1, 2**32 - 1), "seeds the weights, dropout and data order"),
    Flag("--iterations-to-skip", POSITIVE, "skip these iterations' batches", nargs="*"),
    Flag("--skip-grad-spikes", Float(positive=True, metavar="K"),
         "skip an update whose gradient norm is over K times the recent median", ours=True),
    Flag("--mtp-loss-scaling-factor", NUMBER, "weight of the mean of the MTP losses",
         needs="--mtp-num-layers"),
    Flag("--freeze", Text("PATTERN"),
         "do not train the tensors whose names match, as in 'embedding.*' 'layers.[0-3].*'",
         nargs="+", accumulates=True, ours=True),
    Flag("--no-check-for-nan-in-loss-and-grad", None, "continue after a loss that is not finite"),
    Flag("--check-weight-hash-across-dp-replicas-interval", POSITIVE,
         "check this often that the replicas are identical"),
    Flag("--train-sync-interval", POSITIVE, "synchronize the device this often"),
    Flag("--manual-gc", None, "collect garbage at the same steps on all ranks, and at no others"),
    Flag("--manual-gc-interval", COUNT, "steps between them; 0 is never", needs="--manual-gc"),
    Flag("--no-manual-gc-eval", None, "do not collect around evaluations", needs="--manual-gc"),
)

SCHEDULE = (
    Flag("--lr", NUMBER, "peak learning rate", None),
    Flag("--min-lr", NUMBER, "where the decay ends"),
    Flag("--decoupled-lr", NUMBER, "peak for the word embedding and the output matrix"),
    Flag("--decoupled-min-lr", NUMBER, "their minimum (default --min-lr)", needs="--decoupled-lr"),
    Flag("--lr-decay-style", Choice("constant", "linear", "cosine", "inverse-square-root", "WSD"),
         "shape of the decay"),
    Flag("--lr-decay-iters", POSITIVE, "end of the decay, warm-up included (default the run's)"),
    Flag("--lr-decay-samples", POSITIVE, "the same, in samples"),
    Flag("--lr-warmup-iters", COUNT, "length of the linear warm-up"),
    Flag("--lr-warmup-samples", COUNT, "the same, in samples"),
    Flag("--lr-warmup-fraction", FRACTION, "the same, as a share of the decay's length"),
    Flag("--lr-warmup-init", NUMBER, "where the warm-up starts"),
    Flag("--lr-wsd-decay-style", Choice("exponential", "linear", "cosine", "minus_sqrt"),
         "shape of WSD's final decay", needs=_WSD),
    Flag("--lr-wsd-decay-iters", POSITIVE, "length of that decay", needs=_WSD),
    Flag("--lr-wsd-decay-samples", POSITIVE, "the same, in samples", needs=_WSD),
    Flag("--weight-decay", NUMBER, "applied to all weights but biases and norms",
         ScheduleConfig.start_weight_decay),
    Flag("--weight-decay-incr-style", Choice("constant", "linear", "cosine"),
         "how it changes over the run"),
    Flag("--start-weight-decay", NUMBER, "its first value, where it changes", None),
    Flag("--end-weight-decay", NUMBER, "its last value", None),
)

_ADAM = "--optimizer adam or muon"
OPTIMIZER = (
    Flag("--optimizer", ImportName(Choice("adam", "sgd", "muon", "dist_muon")),
         "`adam` is AdamW; `dist_muon` is `muon` with --use-distributed-optimizer; or your own, "
         "as in torch.optim:RMSprop"),
    Flag("--adam-beta1", FRACTION, "decay of the first moment", needs=_ADAM),
    Flag("--adam-beta2", FRACTION, "decay of the second moment", needs=_ADAM),
    Flag("--adam-eps", ABOVE_ZERO, "added to the denominator", needs=_ADAM),
    Flag("--sgd-momentum", FRACTION, "momentum of SGD", needs="--optimizer sgd"),
    Flag("--apply-wd-to-qk-layernorm", None, "decay the query and key norms, alone among norms",
         needs="--qk-layernorm"),
    Flag("--clip-grad", Float(in_fp32=False), "largest global gradient norm; 0 turns clipping off"),
)

PRECISION = (
    Flag("--bf16", None, "compute in bfloat16, with fp32 master weights"),
    Flag("--fp16", None, "compute in float16, with loss scaling too"),
    Flag("--loss-scale", ABOVE_ZERO, "a fixed loss scale (default dynamic)", needs="--fp16"),
    Flag("--initial-loss-scale", ABOVE_ZERO, "initial dynamic scale", needs="--fp16"),
    Flag("--min-loss-scale", ABOVE_ZERO, "lowest dynamic scale", needs="--fp16"),
    Flag("--loss-scale-window", POSITIVE, "good steps before it doubles", needs="--fp16"),
    Flag("--hysteresis", POSITIVE, "overflows before it halves", needs="--fp16"),
    Flag("--grad-reduce-in-bf16", None, "accumulate and reduce gradients in bf16: 2 bytes, not 4",
         needs="--bf16"),
    Flag("--ddp-reduce-scatter-with-fp32-accumulation", None,
         "sum the replicas' bf16 gradients in fp32, and round once"),
    Flag("--use-precision-aware-optimizer", None, "allow bf16 in the three flags that follow"),
    Flag("--main-grads-dtype", Choice("fp32", "bf16"), "`bf16` is --grad-reduce-in-bf16",
         needs="--bf16"),
    Flag("--exp-avg-dtype", Choice("fp32", "bf16"), "how Adam's first moment is stored"),
    Flag("--exp-avg-sq-dtype", Choice("fp32", "bf16"), "how Adam's second moment is stored"),
    Flag("--main-params-dtype", Choice("fp32"), "how master weights are stored", "fp32"),
    Flag("--transformer-impl", Choice("local", "transformer_engine"),
         "kernel library (default Transformer Engine where it runs, else local)"),
    Flag("--attention-backend", Text("{auto,flash,fused}"),
         "flash attention, or cuDNN's fused attention; any other value is ignored"),
    Flag("--deterministic-mode", None, "use only kernels that repeat bit for bit"),
    Flag("--fp8-format", Choice("e4m3", "hybrid"), "FP8 linear layers, through Transformer Engine"),
    Flag("--fp8-recipe", Choice("delayed", "tensorwise", "blockwise", "mxfp8"),
         "FP8 scaling recipe", Fp8Config.recipe, needs="--fp8-format"),
    Flag("--fp8-margin", Integer(0, 127), "headroom of delayed scales", Fp8Config.margin,
         needs="--fp8-format"),
    Flag("--fp8-amax-history-len", SIZE, "steps of amax history", Fp8Config.amax_history_len,
         needs="--fp8-format"),
    Flag("--fp8-amax-compute-algo", Choice("most_recent", "max"), "amax taken from that history",
         Fp8Config.amax_compute_algo, needs="--fp8-format"),
    Flag("--first-last-layers-bf16", None, "keep the first and the last layers out of FP8",
         needs="--fp8-format"),
    Flag("--num-layers-at-start-in-bf16", COUNT, "how many of the first",
         needs="--first-last-layers-bf16"),
    Flag("--num-layers-at-end-in-bf16", COUNT, "how many of the last",
         needs="--first-last-layers-bf16"),
    Flag("--disable-bf16-reduced-precision-matmul", None,
         "make cuBLAS keep the partial sums of bf16 products in fp32", needs="--bf16"),
)

PARALLELISM = (
    Flag("--tensor-model-parallel-size", RANKS, "TP: ranks that share each layer", 1),
    Flag(_PP, RANKS, "PP: pipeline stages", 1),
    Flag("--context-parallel-size", RANKS, "CP: ranks that share each sequence", 1),
    Flag("--expert-model-parallel-size", RANKS, "EP: ranks that each hold some of the experts", 1,
         needs=_MOE),
    Flag("--expert-tensor-parallel-size", RANKS, "ETP: ranks that share each expert (default TP)",
         needs=_MOE),
    Flag("--sequence-parallel", None, "split norms and residuals along the sequence too",
         needs="--tensor-model-parallel-size"),
    Flag("--use-tp-pp-dp-mapping", None, "number the ranks with PP inside DP"),
    Flag("--pipeline-schedule", Choice("1f1b", "zero-bubble"),
         "`zero-bubble` puts off weight gradients, to fill the stages' idle time", needs=_PP,
         ours=True),
    Flag("--num-virtual-stages-per-pipeline-rank", LAYERS, "interleave N model chunks on each rank",
         needs=_PP),
    Flag("--num-layers-per-virtual-pipeline-stage", LAYERS, "the same, by the size of a chunk",
         needs=_PP),
    Flag("--microbatch-group-size-per-virtual-pipeline-stage", BATCH,
         "microbatches that pass a chunk before the next chunk runs (default PP)", needs=_PP),
    Flag("--decoder-first-pipeline-num-layers", LAYERS, "layers on the first stage", needs=_PP),
    Flag("--decoder-last-pipeline-num-layers", LAYERS, "layers on the last stage", needs=_PP),
    Flag("--account-for-embedding-in-pipeline-split", None, "count it as a layer", needs=_PP),
    Flag("--account-for-loss-in-pipeline-split", None, "count it as a layer", needs=_PP),
    Flag("--balance-pipeline-stages", None, "split by FLOPs, the output layer's included",
         needs=_PP, ours=True),
    Flag(LAYOUT_FLAG, PipelineLayout(), "what each stage holds, virtual stages included: the "
         "embedding (E), layers (t), MTP layers (m) and the loss (L)", needs=_PP),
    *SHARDING,
    Flag("--overlap-grad-reduce", None, "reduce gradients during the last backward pass"),
    Flag("--overlap-param-gather", None, "all-gather weights during the next forward pass"),
    Flag("--ddp-bucket-size", POSITIVE, "parameters in one gradient bucket"),
    Flag("--recompute-granularity", Choice("full", "selective"),
         "recompute whole layers, or attention and the activation alone, in the backward pass"),
    Flag("--recompute-activations", alias_for="--recompute-granularity selective"),
    Flag("--recompute-modules", Choice(*RECOMPUTE_MODULES),
         "what `selective` recomputes, in place of attention and the activation", nargs="*",
         needs="--recompute-granularity selective"),
    Flag("--recompute-method", Choice("uniform", "block"),
         "`uniform` recomputes all layers, N at a time; `block` only the first N of each stage",
         needs=_FULL),
    Flag("--recompute-num-layers", LAYERS, "N for --recompute-method", needs=_FULL),
    Flag("--moe-layer-recompute", None, "recompute each layer's router and experts", needs=_MOE),
    Flag("--fine-grained-activation-offloading", None,
         "accepted with a warning that gives the bytes at stake: nothing is offloaded"),
    Flag("--cpu-offloading-num-layers", COUNT, "the same"),
)

TOKENIZER = (
    Flag("--tokenizer-type", Choice("GPT2BPETokenizer", "HuggingFaceTokenizer", "SFTTokenizer",
                                    "GPTSentencePieceTokenizer", "SentencePieceTokenizer",
                                    "Llama2Tokenizer", "TikTokenizer", "NullTokenizer"),
         "kind of tokenizer (default GPT2BPETokenizer, or what --tokenizer-model is)", None),
    Flag("--vocab-file", FILE, "GPT-2 BPE's vocabulary"),
    Flag("--merge-file", FILE, "GPT-2 BPE's merges"),
    Flag("--tokenizer-model", PATH, "a SentencePiece file, TikTokenizer's JSON file, or a Hugging "
         "Face folder, name or tokenizer.json"),
    Flag("--eos-token", Text("TOKEN"), "a Hugging Face tokenizer's end of document; a bare "
         "tokenizer.json needs it", ours=True),
    Flag("--vocab-size", SIZE, "size of NullTokenizer, or of TikTokenizer (default 131072); also "
         "what --dry-run assumes of others"),
    Flag("--null-tokenizer-eod-id", COUNT, "NullTokenizer's end of document (default the last id)"),
    Flag("--tiktoken-pattern", Choice("v1", "v2"), "how TikTokenizer splits text into words"),
    Flag("--tiktoken-num-special-tokens", SIZE, "its special tokens, which take the first ids"),
    Flag("--tiktoken-special-tokens", Text("TOKEN"), "the first of them, in order (default "
         "`<unk> <s> </s> <mask> <pad> <cls> <sep>`)", nargs="+"),
    Flag("--tokenizer-special-tokens", Text("TOKEN"), "the same; for TikTokenizer only", nargs="+"),
    Flag("--make-vocab-size-divisible-by", SIZE, "pad the vocabulary to this times TP"),
    Flag("--padded-vocab-size", SIZE, "pad it to exactly this"),
)

DATA = (
    Flag("--data-path", PATH, "dataset prefixes, or in SFT files, folders or patterns; or "
         "WEIGHT PATH pairs", nargs="+"),
    Flag("--split", Text("TRAIN,VALID,TEST"), "shares of --data-path (default 969,30,1; in SFT "
         "90,10,0 where there is an evaluation and no --valid-data-path)"),
    Flag("--train-data-path", PATH, "the same list, used whole for training", nargs="+"),
    Flag("--valid-data-path", PATH, "for validation; NAME=PATH makes a set of its own", nargs="+"),
    Flag("--test-data-path", PATH, "for the final test, likewise", nargs="+"),
    Flag("--data-args-path", FILE, "a file that holds the words of --data-path"),
    Flag("--per-split-data-args-path", FILE, "a JSON file with the lists train, valid and test"),
    Flag("--data-cache-path", DIR, "where indices and tokenized rows are kept"),
    Flag("--mock-data", None, "train on synthetic tokens", only=PretrainConfig),
    Flag("--dataloader-type", Choice("single", "cyclic"), "one pass in order, or reshuffled epochs",
         only=PretrainConfig),
    Flag("--no-data-sharding", None, "make the cyclic order the same at any DP",
         needs="--dataloader-type cyclic", only=PretrainConfig),
    Flag("--mid-level-dataset-surplus", Float(maximum=1000),
         "extra share of samples drawn for each source of a blend", only=PretrainConfig),
    Flag("--eod-mask-loss", None, "no loss on the token after an end of document",
         only=PretrainConfig),
    Flag("--reset-position-ids", None, "restart learned positions in each document",
         needs="--position-embedding-type learned_absolute", only=PretrainConfig),
    Flag("--reset-attention-mask", None, "keep attention within documents", only=PretrainConfig),
)

FINE_TUNING = (
    Flag("--sft", None, "fine-tune on conversations, as finetune_sft.py does"),
    Flag("--train-on", Choice("assistant", "last-turn", "all"), "which tokens are targets",
         only=SftConfig, ours=True),
    Flag("--chat-template", FILE, "a Jinja template in place of the tokenizer's own",
         only=SftConfig),
    Flag("--add-special-tokens", Text("TOKEN"), "add these to the tokenizer and the embeddings",
         nargs="+", only=SftConfig, ours=True),
    Flag("--skip-bad-rows", None, "count and skip bad rows", only=SftConfig, ours=True),
    Flag("--valid-streaming", None, "read validation files as they are scored, with no cache",
         only=SftConfig, ours=True),
    Flag("--sft-tokenizer-prompt-format", Choice("default", "identity"), "`default` renders with "
         "the chat template and trains on every token; `identity` joins the bare contents",
         only=SftConfig),
)

EVALUATION = (
    Flag("--eval-interval", POSITIVE, "evaluate every N iterations, and at the end"),
    Flag("--eval-steps", COUNT, "score at most N global batches of each set; 0 scores it "
         "whole (default 100; in SFT 0)", ours=True),
    Flag("--eval-iters", COUNT, "the same, except that 0 turns evaluation off"),
    Flag("--full-validation", None, "score each set whole"),
    Flag("--eval-global-batch-size", BATCH, "samples in such a batch (default as in training)"),
    Flag("--eval-micro-batch-size", BATCH, "samples in one forward pass (default as in training)"),
    Flag("--eval-at-start", None, "evaluate before the first iteration too", ours=True),
    Flag("--skip-train", None, "evaluate and do nothing else"),
    Flag("--early-stopping-patience", POSITIVE,
         "stop after N evaluations with no better validation loss", ours=True),
    Flag("--eval-prompts", FILE, "generate text for this file's prompts at each evaluation",
         ours=True),
    Flag("--eval-max-new-tokens", POSITIVE, "the most for each prompt", EvalConfig.max_new_tokens,
         needs="--eval-prompts", ours=True),
)

CHECKPOINTS = (
    Flag("--save", DIR, "where checkpoints are written; a command run again resumes its own "
         "there, and another run's are refused"),
    Flag("--save-interval", POSITIVE, "save every N iterations", needs="--save"),
    Flag("--save-retain-interval", POSITIVE, "keep only the newest and the multiples of this",
         needs="--save"),
    Flag("--keep-last-checkpoints", POSITIVE, "keep the newest N", needs="--save", ours=True),
    Flag("--keep-best-checkpoint", None, "also keep the one with the best validation loss",
         needs="--save", ours=True),
    Flag("--async-save", None, "write in the background", needs="--save"),
    Flag("--no-save-optim", None, "leave the optimizer's state out", needs="--save"),
    Flag("--ckpt-format", Choice("torch_dist", "torch", "torch_dcp", "fsdp_dtensor", "zarr"),
         "accepted with a notice: checkpoints are written in our own format"),
    Flag("--load", DIR, "resume from here, if it holds a checkpoint"),
    Flag("--pretrained-checkpoint", Text("SOURCE", is_path=True), "otherwise start from these "
         "weights: our checkpoint, a Hugging Face name or folder, or Megatron's torch_dist"),
    Flag("--finetune", None, "take only the weights from --load", needs="--load"),
    Flag("--moe-use-upcycling", None, "make the experts from the MLPs of a dense --load or "
         "--pretrained-checkpoint; a command run again resumes itself"),
    Flag("--moe-upcycling-granularity", SIZE, "slices that each MLP is cut into (default 1, or "
         "what the two widths imply)", needs="--moe-use-upcycling"),
    Flag("--no-load-optim", None, "start the optimizer and its schedule anew, once",
         needs="--load"),
    Flag("--ckpt-step", COUNT, "load this iteration, not the newest; a command run again "
         "resumes itself"),
    Flag("--exit-on-missing-checkpoint", None, "fail if --load holds none", needs="--load"),
    Flag("--use-checkpoint-args", None, "take the architecture and tokenizer from --load"),
    Flag("--override-opt-param-scheduler", None, "on resuming, follow the flags' schedule",
         alt_name="--override-opt_param-scheduler"),
    Flag("--use-checkpoint-opt-param-scheduler", None, "on resuming, follow the saved schedule",
         alt_name="--use-checkpoint-opt_param-scheduler"),
)

LOGGING = (
    Flag("--log-interval", POSITIVE, "iterations between log lines"),
    Flag("--logging-level", COUNT, "level of Python's root logger; above 20 (INFO), a run prints "
         "only its results and warnings; at 10, a terminal lists all arguments too"),
    Flag("--log-throughput", None, "add TFLOP/s per GPU to the line"),
    Flag("--log-params-norm", None, "add the norm of the weights"),
    Flag("--log-num-zeros-in-grad", None, "add the count of zero gradient entries"),
    Flag("--moe-per-layer-logging", None, "add each layer's auxiliary losses to the scalars",
         needs=_MOE),
    Flag("--log-memory-interval", POSITIVE, "print the memory in use this often"),
    Flag("--metrics-file", FILE, "append records here, one JSON object a line", ours=True),
    Flag("--timing-log-level", Integer(0, 2), "how many timers are printed, from 0 to 2"),
    Flag("--timing-log-option", Choice("minmax", "max", "all"), "which ranks' times"),
    Flag("--tensorboard-dir", DIR, "where TensorBoard's events are written"),
    Flag("--tensorboard-log-interval", POSITIVE, "iterations between scalars"),
    Flag("--log-timers-to-tensorboard", None, "add the timers to the scalars"),
    Flag("--log-memory-to-tensorboard", None, "add the memory in use"),
    Flag("--log-validation-ppl-to-tensorboard", None, "add the validation perplexity"),
    Flag("--log-world-size-to-tensorboard", None, "add the number of ranks"),
    Flag("--wandb-project", WORD, "log to this Weights & Biases project"),
    Flag("--wandb-exp-name", WORD, "name of the run there", needs="--wandb-project"),
    Flag("--wandb-entity", WORD, "its user or team", needs="--wandb-project"),
    Flag("--wandb-save-dir", DIR, "its local folder", needs="--wandb-project"),
    Flag("--log-straggler", None, "report slow ranks, the cause and the cost"),
    Flag("--disable-straggler-on-startup", None, "start with those reports switched off",
         needs="--log-straggler"),
    Flag("--straggler-minmax-count", POSITIVE, "slowest and fastest ranks to list",
         needs="--log-straggler"),
    Flag("--straggler-ctrlr-port", Integer(1, 65535), "a loopback port on which a request switches "
         "the reports on or off (default none is opened)", needs="--log-straggler"),
    Flag("--profile", None, "profile a range of iterations"),
    Flag("--use-pytorch-profiler", None, "with PyTorch's profiler, where on a GPU the default is "
         "Nsight Systems", needs="--profile"),
    Flag("--profile-step-start", COUNT, "start after N iterations", needs="--profile"),
    Flag("--profile-step-end", COUNT, "stop after N iterations", needs="--profile"),
    Flag("--profile-ranks", COUNT, "on these ranks (default all)", nargs="+", needs="--profile"),
)

CLUSTER = (
    Flag("--distributed-backend", Choice("nccl", "gloo"), "with no GPU it is gloo"),
    Flag("--distributed-timeout-minutes", DURATION, "longest wait in a collective"),
    Flag("--hang-timeout-seconds", DURATION, "end the job and name the rank after X seconds "
         "without progress (default 0.8 of the distributed timeout)", None, ours=True),
    Flag("--startup-timeout-seconds", DURATION, "the same for start-up, with its index builds and "
         "loading (default 10 hang timeouts, and at least 60)", None, ours=True),
    Flag("--save-timeout-seconds", DURATION, "the same for one save (default likewise)", None,
         ours=True),
    Flag("--exit-signal-handler", None, "on SIGTERM or SIGUSR1, save and exit 0"),
    Flag("--exit-signal", Choice("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"),
         "another signal that does the same", needs="--exit-signal-handler"),
    Flag("--exit-duration-in-mins", DURATION, "save and exit after X minutes"),
    Flag("--exit-interval", POSITIVE, "save and exit at a multiple of this iteration"),
    Flag("--exit-status-file", FILE, "write here how the run ended, for a script that requeues it",
         ours=True),
)

BEFORE_A_RUN = (
    Flag("--config", FILE, "a YAML file with flags as keys, in any grouping; the command line wins",
         ours=True),
    Flag("--dry-run", None, "check the flags, print the plan and exit; needs no GPU and no data",
         ours=True),
    Flag("--world-size", RANKS, "the number of ranks for --dry-run or --show-batch", ours=True),
    *TARGET_GPU,
    Flag("--show-batch", POSITIVE, "print this iteration's batch, targets marked, and exit",
         ours=True),
)

OLD_SPELLINGS = (
    Flag("--encoder-num-layers", LAYERS, alias_for="--num-layers"),
    Flag("--encoder-seq-length", SIZE, alias_for="--seq-length"),
    Flag("--use-rotary-position-embeddings", alias_for=_ROPE),
    Flag("--activations-checkpoint-method", Choice("uniform", "block"),
         alias_for=f"{_FULL} --recompute-method"),
    Flag("--activations-checkpoint-num-layers", LAYERS, alias_for="--recompute-num-layers"),
    Flag("--persistent-save-interval", POSITIVE, alias_for="--save-interval"),
    Flag("--no-position-embedding", None, "accepted only together with rotary positions"),
)
# fmt: on

GROUPS = {
    "Before a run": BEFORE_A_RUN,
    "Model": MODEL,
    "Positions": POSITIONS,
    "Multi-latent attention": LATENT_ATTENTION,
    "Mixture of experts": EXPERTS + ROUTER,
    "Training": TRAINING,
    "Learning rate and weight decay": SCHEDULE,
    "Optimizer": OPTIMIZER,
    "Muon": MUON,
    "Precision and kernels": PRECISION,
    "Parallelism and memory": PARALLELISM,
    "Tokenizer": TOKENIZER,
    "Data": DATA,
    "Fine-tuning": FINE_TUNING,
    "DPO": DPO,
    "LoRA": LORA,
    "Evaluation": EVALUATION,
    "Checkpoints": CHECKPOINTS,
    "Logging": LOGGING,
    "Cluster": CLUSTER,
    "Your own code": USER_CODE,
    "Old spellings": OLD_SPELLINGS,
}
FLAGS = tuple(flag for group in GROUPS.values() for flag in group)

# At most one of each may be given. One on the command line overrides the others in --config.
MUTUALLY_EXCLUSIVE = (
    ("--num-layers", "--encoder-num-layers"),
    ("--seq-length", "--encoder-seq-length"),
    ("--swiglu", "--geglu", "--quick-geglu", "--squared-relu"),
    ("--bf16", "--fp16"),
    ("--tiktoken-special-tokens", "--tokenizer-special-tokens"),
    ("--train-iters", "--train-samples", "--train-epochs"),
    ("--rampup-batch-size", "--step-batch-size-schedule"),
    ("--num-virtual-stages-per-pipeline-rank", "--num-layers-per-virtual-pipeline-stage"),
    ("--mock-data", "--data-path", "--data-args-path", "--train-data-path"),
    ("--override-opt-param-scheduler", "--use-checkpoint-opt-param-scheduler"),
    ("--dry-run", "--show-batch"),
)
