"""Each example of an extension, as a script, in two layouts and across a resume."""

import ast
import sys

import pytest

import megatron_lite
from tests.extensions.support import CP2, PP2, SP, TP2, WITHOUT_DATA, ZERO1, ZERO3, Script
from tests.integration import launchers
from tests.support import ROOT, TINY_JOB, launch

# The layout that saves, and the one that resumes.
EXAMPLES = {
    "own_mlp.py": (f"{TP2} {SP}", ZERO3),
    "own_attention.py": (CP2, f"{TP2} {SP}"),
    "auxiliary_loss.py": (TP2, PP2),
    "own_loss.py": (TP2, CP2),
    "own_optimizer.py": (ZERO1, TP2),
    "own_data.py": ("", PP2),
    "own_hook.py": (TP2, ZERO3),
}


@pytest.mark.parametrize("name", [*EXAMPLES, "lr_sweep.py"])
def test_an_example_is_short_and_imports_only_public_names(name):
    source = (ROOT / "examples" / name).read_text()
    assert len(source.splitlines()) < 60
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module == "megatron_lite":
            assert {alias.name for alias in node.names} <= {*megatron_lite.__all__}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "megatron_lite":
            assert node.attr in megatron_lite.__all__
        elif isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or node.names[0].name
            allowed = module.partition(".")[0] in {"torch", *sys.stdlib_module_names}
            assert allowed or module == "megatron_lite"


def logged(job):
    keys = ("loss", "grad_norm", "activation_l1", "cross_entropy", "embedding_rms")
    return [record[key] for record in job.events("train") for key in keys if key in record]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains_alike_in_two_layouts_and_resumes_in_either(name, tmp_path):
    first, second = EXAMPLES[name]
    base = WITHOUT_DATA if name == "own_data.py" else TINY_JOB
    flags, main = (base, "--position-embedding-type rope --lr 1e-2"), Script(name)
    alone = launch(*flags, main=main)
    whole = launch(*flags, first, "--save-interval 3 --save", tmp_path, ranks=2, main=main)
    assert logged(whole) == pytest.approx(logged(alone), rel=2e-4)
    later = logged(whole)[len(logged(whole)) // 2 :]
    resume = (*flags, "--ckpt-step 3 --load", tmp_path)
    assert logged(launch(*resume, first, ranks=2, main=main)) == later
    assert logged(launch(*resume, second, ranks=2, main=main)) == pytest.approx(later, rel=2e-4)


@pytest.mark.slow
def test_the_hook_example_obeys_its_files(tmp_path):
    (tmp_path / "STOP").touch()
    job = launch(
        TINY_JOB, "--save-interval 9 --save", tmp_path, ranks=2, main=Script("own_hook.py")
    )
    assert len(job.losses) == 1 and (tmp_path / "iter_0000001").is_dir()
    assert "exiting program at iteration 1, as a hook asked" in job.output


@pytest.mark.slow
def test_the_sweep_reads_results_and_resumes_under_another_layout(tmp_path):
    flags = (TINY_JOB, "--eval-iters 1 --save-interval 3")
    stopped = launch(
        *flags, TP2, "--exit-interval 4", ranks=2, main=Script("lr_sweep.py", (tmp_path,))
    )
    assert f"stopped at iteration 4, with {tmp_path}/lr-0.001/iter_0000004" in stopped.output
    job = launch(*flags, PP2, ranks=2, main=Script("lr_sweep.py", (tmp_path,)))
    losses = [record["loss"] for record in job.events("eval") if record["split"] == "valid"]
    best = (0.001, 0.01)[losses.index(min(losses))]
    line = f"best: {tmp_path}/lr-{best}/iter_0000006, with a validation loss of {min(losses):.4f}"
    assert len(job.losses) == 2 + 6 and job.output.count(line) == 2  # on each rank


@pytest.mark.slow
def test_a_script_whose_block_fails_under_torchrun_prints_one_message(tmp_path):
    source = (ROOT / "examples" / "own_mlp.py").read_text()
    (script := tmp_path / "mine.py").write_text(
        source.replace("self.local_shard(self.gain)", "self.gain")
    )
    code, output = launchers.run(launchers.torchrun(script), tmp_path, TP2)
    assert code == 1 and "megatron_lite/training.py" not in output
    assert output.count("the block mine:NormedMLP at layers.1.mlp failed: RuntimeError") == 1
