"""The activation memory of one mixture-of-experts layer, if tokens are routed evenly.

Each term is a tensor of `model/moe`, or of the permutation and the grouped products in `kernels`.
"""

from megatron_lite.config import Config
from megatron_lite.spec.model import MlpSpec, MoeSpec

INDEX_BYTES = 8


class MoeActivations:
    """Bytes of an MoE layer for one microbatch on one rank, without the shared expert."""

    def __init__(self, config: Config, on_gpu: bool, size: int) -> None:
        self.config, self.on_gpu, self.size, self.wide = config, on_gpu, size, max(4, size)
        model, layout = config.model, config.layout
        self.gated = model.gated_linear_unit
        self.recomputes_act = layout.recomputes("moe_act")
        self.compiled = on_gpu and not config.kernels.deterministic_mode
        self.tokens = config.micro_batch_size * config.sample_length // layout.cp // layout.tp
        self.exchanges = layout.ep * layout.expert_tp > 1
        self.local_experts = model.num_experts // layout.ep
        self.width = model.moe_ffn_hidden_size // layout.expert_tp

        # A token goes to each ETP part of an expert. Only the all-to-all leaves dropped ones out.
        self.rows = self.tokens * model.moe_router_topk * layout.expert_tp
        if self.exchanges and not config.training.skip_train:
            self.rows = int(self.rows * min(1, config.router.moe_expert_capacity_factor or 1))
        self.rows_bytes = self.rows * model.hidden_size * size  # the experts' input, or output
        self.ffn_bytes = self.rows * self.width * size

    def saved(self, moe: MoeSpec) -> int:
        """Bytes saved for backward, not counting the layer's own input."""
        experts = moe.expert_kinds
        # The weighted sum keeps the experts' output, and the activation its input.
        total = self.rows_bytes + (1 + self.gated) * self.ffn_bytes
        # A linear layer saves its input only for its weight's gradient.
        if any(linear.saves_input for expert in experts for linear in expert.fc1):
            total += self.rows_bytes
        if any(expert.down.saves_input for expert in experts) and not self.recomputes_act:
            total += self.ffn_bytes
        total += max(map(self._lora, experts))
        # Each row's expert, weight and three indices, and two more to regroup what has arrived.
        indices = 4 + 2 * (self.exchanges and self.local_experts > 1)
        return total + self.rows * (indices * INDEX_BYTES + self.wide) + self._router(moe)

    def fp8_change(self, moe: MoeSpec) -> int:
        """What FP8 adds to `saved`: the experts' linear layers keep their inputs in one byte."""
        if self.config.lora or not any(expert.trains for expert in moe.expert_kinds):
            return 0
        wide = self.rows_bytes + self.ffn_bytes * (not self.recomputes_act)
        return (self.rows_bytes + self.ffn_bytes) // self.size - wide

    def router_keeps_input(self, moe: MoeSpec) -> bool:
        """Whether it saves the layer's input itself, and no jittered or widened copy."""
        jitters = self.config.router.moe_input_jitter_eps
        return moe.router.saves_input and not jitters and self._router_size() == self.size

    def forward(self) -> int:
        """Peak bytes with no backward pass: the experts' input, and their activation or output."""
        activation = (4 if self.gated else 2) * self.ffn_bytes
        output = (2 + self.gated) * self.ffn_bytes + self.rows_bytes
        return self.rows_bytes + max(activation, output, self._weighted_sum())

    def backward(self) -> int:
        """The largest temporaries, less what the layer has freed by then."""
        # The activation's gradients are a dense MLP's. The experts' output is gone by then.
        in_place = self._in_place() and self.config.model.has_plain_swiglu
        tensors = 2 if not self.gated else 3 if self.compiled or in_place else 5
        activation = (tensors - (not self.recomputes_act)) * self.ffn_bytes - self.rows_bytes
        down = (1 + self.recomputes_act) * self.ffn_bytes
        if self.on_gpu and self.config.kernels.dtype == "bfloat16":
            # The grouped product returns the weights' gradients, which are added up afterwards.
            matrices = self.local_experts * self.width * self.config.model.hidden_size * self.size
            down += matrices
            activation = max(activation, (1 + self.gated) * matrices)
        return max(activation, down, self._weighted_sum())

    def _lora(self, expert: MlpSpec) -> int:
        """The input of each adapter's B; with dropout, also A's own input and its mask."""
        adapters = [each.lora for each in (*expert.fc1, expert.down) if each.lora]
        inputs = (a.a.local_shape(self.config.layout.expert_tp)[1] for a in adapters if a.dropout)
        return self.rows * (
            sum(a.rank for a in adapters) * self.size + sum(inputs) * (self.size + 1)
        )

    def _weighted_sum(self) -> int:
        """Temporary bytes of the unpermute. Uncompiled, it adds a product and fp32 copies."""
        if self.compiled:
            return self.rows_bytes
        copies = 2 * self.wide + self.size * (not self._in_place())
        return self.rows_bytes // self.size * copies

    def _in_place(self) -> bool:
        """Whether the CPU's own kernels run, which take no 16-bit numbers."""
        return not self.on_gpu and self.size == self.wide

    def _router_size(self) -> int:
        sizes = {None: 0, "fp32": 4, "fp64": 8}
        return max(self.size, sizes[self.config.router.moe_router_dtype])

    def _router(self, moe: MoeSpec) -> int:
        model, router, size = self.config.model, self.config.router, self._router_size()
        inputs = self.tokens * model.hidden_size
        total = inputs * self.size if router.moe_input_jitter_eps else 0  # the noise
        if moe.router.saves_input and not self.router_keeps_input(moe):
            total += inputs * size
        if size > self.size:
            total += moe.num_experts * model.hidden_size * size  # the widened weight

        # Tensors of [tokens, experts]: the logits, the scores that choose, and those that balance.
        function, losses = model.moe_router_score_function, router.loss_coefficients
        chooses_by_logits = function == "softmax" and not model.moe_router_pre_softmax
        keeps_logits = chooses_by_logits or function == "sqrtsoftplus" or "z_loss" in losses
        scores = (not chooses_by_logits) + bool(losses.keys() - {"z_loss"})
        tables = keeps_logits + scores * (2 if function == "sqrtsoftplus" else 1)
        tables += "seq_load_balancing_loss" in losses  # each token's own sequence's shares
        return total + tables * self.tokens * moe.num_experts * max(4, size)
