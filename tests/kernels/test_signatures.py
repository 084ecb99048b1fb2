"""The doubles against the source in Transformer Engine's wheel, which is parsed and never run.

The doubles take no argument that they do not name, and the adapters run on them. So what holds
here for the doubles holds for every call that we make.
"""

import ast
import inspect
import os
import zipfile
from inspect import Parameter

import pytest

from megatron_lite.config import Fp8Config
from megatron_lite.kernels.attention.flash import NEWER_VERSIONS
from tests.kernels import doubles

ATTENTION = "pytorch/attention/dot_product_attention/dot_product_attention"
GROUPED = "pytorch/module/grouped_linear"
RECIPES = "common/recipe/__init__"

# Where each is defined. Further places are those that it hands its `**kwargs` on to.
DEFINITIONS = {
    "Linear": ["pytorch/module/linear"],
    "Linear.forward": ["pytorch/module/linear"],
    "GroupedLinear": [GROUPED],
    "GroupedLinear.forward": [GROUPED],
    "LayerNorm": ["pytorch/module/layernorm", "pytorch/ops/basic/layer_norm"],
    "RMSNorm": ["pytorch/module/rmsnorm", "pytorch/ops/basic/rmsnorm"],
    "DotProductAttention": [ATTENTION],
    "DotProductAttention.forward": [ATTENTION],
    "autocast": ["pytorch/quantization"],
    "is_fp8_available": ["pytorch/quantization"],
    "is_mxfp8_available": ["pytorch/quantization"],
    "is_fp8_block_scaling_available": ["pytorch/quantization"],
    "DelayedScaling": [RECIPES],
    "Float8CurrentScaling": [RECIPES],
    "Float8BlockScaling": [RECIPES],
    "MXFP8BlockScaling": [RECIPES],
}


@pytest.fixture(scope="module")
def source():
    wheel = os.environ.get("MEGATRON_LITE_TE_WHEEL")
    if not wheel:
        pytest.skip("MEGATRON_LITE_TE_WHEEL does not name a wheel of Transformer Engine")

    def source(file, name=""):
        with zipfile.ZipFile(wheel) as archive:
            node = ast.parse(archive.read(f"transformer_engine/{file}.py"))
        for part in filter(None, name.split(".")):
            (node,) = (child for child in node.body if getattr(child, "name", None) == part)
        return node

    return source


def parameters(node):
    """Names, in order, to the text of their defaults, or to None where they have none."""
    if isinstance(node, ast.ClassDef):
        for child in node.body:
            if getattr(child, "name", None) == "__init__":
                return parameters(child)
        fields = (child for child in node.body if isinstance(child, ast.AnnAssign))
        return {field.target.id: field.value and ast.unparse(field.value) for field in fields}
    spec = node.args
    defaults = [None] * (len(spec.args) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
    pairs = zip(spec.args + spec.kwonlyargs, defaults, strict=True)
    return {a.arg: default and ast.unparse(default) for a, default in pairs if a.arg != "self"}


def calls(node, function):
    found = (call for call in ast.walk(node) if isinstance(call, ast.Call))
    return [call for call in found if ast.unparse(call.func) == function]


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_double_takes_only_what_the_real_one_does(source, name):
    real = {}
    for file in reversed(DEFINITIONS[name]):
        real |= parameters(source(file, name))
    double = doubles.transformer_engine
    for part in name.split("."):
        double = getattr(double, part)
    ours = {k: v for k, v in inspect.signature(double).parameters.items() if k != "self"}

    assert ours.keys() <= real.keys()
    assert {key for key, default in real.items() if default is None} <= ours.keys()
    positional = [key for key, value in ours.items() if value.kind is not Parameter.KEYWORD_ONLY]
    assert positional == list(real)[: len(positional)]
    for key, value in ours.items():
        if value.default is not Parameter.empty:
            assert real[key] in (repr(value.default), str(value.default)), key


@pytest.mark.parametrize("module", doubles.TRANSFORMER_ENGINE)
def test_every_name_is_where_we_look_for_it(source, module):
    tree = source("/".join([*module.split(".")[1:], "__init__"]))
    imports = (node for node in tree.body if isinstance(node, ast.ImportFrom))
    exported = {alias.asname or alias.name for node in imports for alias in node.names}
    exported |= {node.name for node in tree.body if isinstance(node, ast.ClassDef)}
    assert set(doubles.TRANSFORMER_ENGINE[module]) <= exported


def test_the_formats_exist(source):
    members = (node for node in source(RECIPES, "Format").body if isinstance(node, ast.Assign))
    assert set(doubles.transformer_engine.Format.__members__) <= {
        node.targets[0].id for node in members
    }


def test_checkpoint_keeps_use_reentrant_for_itself(source):
    checkpoint = source("pytorch/distributed", "checkpoint")
    assert list(parameters(checkpoint)) == ["function"] and checkpoint.args.vararg
    assert "use_reentrant" in [call.args[0].value for call in calls(checkpoint, "kwargs.pop")]


def test_the_adam_kernel_is_called_as_its_own_optimizer_calls_it(source):
    """The kernel is C++, so its one caller stands in for a signature."""
    step = source("pytorch/optimizers/fused_adam", "FusedAdam.step")
    (call,) = calls(step, "multi_tensor_applier")
    theirs = [ast.unparse(a) for a in call.args[3:] if not isinstance(a, ast.Starred)]
    ours = list(inspect.signature(doubles.apex.multi_tensor_adam).parameters)[3:]
    assert [
        text.removeprefix("self.").removeprefix("group['").rstrip("']") for text in theirs
    ] == ours
    assert "[g_of_f32_model, p_f32_model, m_of_f32_model, v_of_f32_model]" in ast.unparse(step)

    applier = ast.unparse(source("pytorch/optimizers/multi_tensor_apply"))
    assert "op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)" in applier
    assert "MultiTensorApply(2048 * 32)" in applier


def test_the_first_microbatch_refreshes_the_cached_weight_and_overwrites_main_grad(source):
    linear = ast.unparse(source("pytorch/module/linear"))
    assert "update_ws = is_first_microbatch is None or is_first_microbatch" in linear
    assert "bwd_args.fuse_wgrad_accumulation and (not bwd_args.is_first_microbatch)" in linear


def test_a_delayed_weight_gradient_is_run_as_its_own_backward_dw_runs_it(source):
    backward_dw = source("pytorch/module/base", "TransformerEngineBaseModule.backward_dw")
    assert "(wgrad, bgrad), _ = self.wgrad_store.pop()" in ast.unparse(backward_dw)
    assert calls(source("pytorch/module/linear"), "bwd_args.wgrad_store.put")


def test_the_delayed_scales_lie_where_we_read_and_write_them(source):
    module = "TransformerEngineBaseModule"
    get = source("pytorch/module/base", f"{module}.get_fp8_meta_tensors")
    appended = [ast.unparse(call.args[0]) for call in calls(get, "fp8_meta_tensors[key].append")]
    assert appended == [f"self.fp8_meta[key].{name}.clone()" for name in ("scale", "amax_history")]
    assert "('scaling_fwd', 'scaling_bwd')" in ast.unparse(get)
    reset = source("pytorch/module/base", f"{module}.reset_fp8_meta_tensors")
    assert parameters(reset) == {"fp8_meta_tensors": "None"}

    roles = calls(source("pytorch/module/linear", "Linear.get_quantizer_roles"), "QuantizerRole")
    columns = [
        key.value.value for role in roles for key in role.keywords if key.arg == "tensor_type"
    ]
    assert columns == ["input", "weight", "grad_output"]
    leaving = source("pytorch/quantization", "FP8GlobalStateManager.autocast_exit")
    assert "torch.is_grad_enabled()" in ast.unparse(leaving)


@pytest.mark.parametrize(
    ("where", "facts"),
    [
        (
            "GroupedLinear.__init__",
            [
                *("self.num_gemms = num_gemms", "self.use_bias = bias"),
                *("register_parameter(f'weight{i}'", "register_parameter(f'bias{i}'"),
                "{'input': 0, 'weight': 1, 'output': 2, 'grad_output': 0, 'grad_input': 1}",
                "self._num_fp8_tensors_per_gemm = {'fwd': 3, 'bwd': 2}",
            ],
        ),
        (
            "GroupedLinear._get_weight_quantizers",  # each expert's scales lie together
            ["self._offsets['weight'] + i * self._num_fp8_tensors_per_gemm['fwd']"],
        ),
        (
            "GroupedLinear.forward",
            [
                "m_splits = torch.tensor(m_splits, dtype=torch.int64, device='cpu')",
                "weight_requires_grad = weight_tensors[0].requires_grad",
            ],
        ),
        ("_GroupedLinear.forward", ["requires_grad(inp, fwd_args.weights[0], fwd_args.biases[0])"]),
        (
            "_grouped_linear_forward_impl",
            ["update_ws = args.is_first_microbatch is None or args.is_first_microbatch"],
        ),
        ("_grouped_linear_setup_ctx", ["weights[j].main_grad for i in range(num_gemms)"]),
        (
            "_grouped_linear_backward_impl",
            [
                "args.fuse_wgrad_accumulation and (not args.is_first_microbatch)",
                "compute_dbias=(args.fp8 or args.debug) and args.use_bias",
                "args.wgrad_store.put([inputmats, grad_output, wgrad_list], grouped_gemm_wgrad)",
            ],
        ),
        (
            "_finish_wgrad",
            ["if not hasattr(weight, 'grad_added_to_main_grad'):\n        return None"],
        ),
    ],
)
def test_the_grouped_linear_does_what_its_double_does(source, where, facts):
    code = ast.unparse(source(GROUPED, where))
    assert [fact for fact in facts if fact not in code] == []


def test_an_experts_rows_are_padded_to_the_size_that_it_asks_for(source):
    sizes = source("pytorch/quantization", "get_align_size_for_quantization").body
    assert f"if recipe.mxfp8():\n    return {Fp8Config(recipe='mxfp8').size_multiple}" in [
        ast.unparse(statement) for statement in sizes
    ]
    for recipe in ("delayed", "tensorwise", "blockwise"):
        assert ast.unparse(sizes[-1]) == f"return {Fp8Config(recipe=recipe).size_multiple}"


@pytest.mark.parametrize("backend", ["FLASH", "FUSED", "UNFUSED"])
def test_the_attention_backends_are_read_from_the_environment_at_each_choice(source, backend):
    choice = source("pytorch/attention/dot_product_attention/utils", "get_attention_backend")
    names = [call.args[0].value for call in calls(choice, "os.environ.get")]
    assert f"NVTE_{backend}_ATTN" in names


def test_it_calls_the_newer_flash_kernels_where_we_look_for_them(source):
    tree = source("pytorch/attention/dot_product_attention/backends")
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    imported = {(node.module, alias.name) for node in imports for alias in node.names}
    assert {(module, "flash_attn_varlen_func") for _, module, _ in NEWER_VERSIONS} <= imported
