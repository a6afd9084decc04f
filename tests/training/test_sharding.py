"""What FSDP sends, and the models that it must cope with."""

import pytest

from tests.support import commands
from tests.support.commands import SHARDED, points, read_metrics, run_training

UNUSUAL = """
import dataclasses, torch, taskdata

@dataclasses.dataclass
class Output:
    parts: dict

class Unit(torch.nn.Module):
    def __init__(self):
        super().__init__()
        norms = torch.nn.GroupNorm(2, 4), torch.nn.LayerNorm(4), torch.nn.BatchNorm1d(4)
        self.norms, self.linear = torch.nn.Sequential(*norms), torch.nn.Linear(4, 4)

    def forward(self, x):
        assert x.dtype == torch.float32
        return Output({"x": Output({"x": self.linear(self.norms(x)).float()})})

@taskdata.register_model("unusual")
class Unusual(taskdata.Model):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.units = torch.nn.ModuleList([Unit(), Unit()])
        self.head = torch.nn.Linear(4, 1)

    def shard_units(self):
        return self.units

    def forward(self, source, mode, padding_mask=None):
        x = (source[0, 0] * torch.arange(64.0).view(16, 4) ** 2).sin()
        for unit in self.units:
            x = unit(x).parts["x"].parts["x"]
        return taskdata.Loss(self.head(x).float().square().sum(), len(x))
"""
NOTING = """
import torch.distributed as dist

def noting(name, collective):
    def call(*arguments, **keys):
        tensor = [*arguments, *keys.values()][0]
        print(f"<{name} {tensor.dtype}>", flush=True)
        return collective(*arguments, **keys)
    return call

for name in dir(dist):
    if name.startswith(("all_gather", "reduce_scatter")) and name.endswith(("tensor", "single")):
        setattr(dist, name, noting(name.split("_")[1], getattr(dist, name)))
"""


def curves(run_dir):
    return [line[key] for line in read_metrics(run_dir) for key in ("loss", "grad_norm")]


@pytest.mark.parametrize(
    ("bf16", "tolerance"), [(False, 1e-4), pytest.param(True, 0.05, marks=pytest.mark.slow)]
)
def test_units_may_return_dataclasses_and_hold_any_norm(tmp_path, bf16, tolerance):
    (tmp_path / "unusual.py").write_text(UNUSUAL)
    keys = f"--user-dir={tmp_path}/unusual.py", "model._name=unusual", f"common.bf16={bf16}"
    for name, own in {"ddp": [], "fsdp": [SHARDED]}.items():
        arguments = points(tmp_path / name, *keys, "optimization.max_update=3", *own)
        run_training(arguments, ranks=2).succeeded()
    assert curves(tmp_path / "fsdp") == pytest.approx(curves(tmp_path / "ddp"), rel=tolerance)


@pytest.mark.slow
def test_bf16_gathers_bf16_sums_float32_and_checkpointing_changes_no_bit(corpus, tmp_path):
    (tmp_path / "noting.py").write_text(NOTING)
    runs = {
        "ddp": ["model.checkpoint_activations=true"],
        "fsdp": [SHARDED],
        "checkpointed": [SHARDED, "model.checkpoint_activations=true"],
    }
    for name, keys in runs.items():
        arguments = [
            f"--user-dir={tmp_path}/noting.py",
            *commands.small_run(corpus, tmp_path / name),
        ]
        keys += ["common.bf16=true", "optimization.max_update=4"]
        output = run_training([*arguments, *keys], ranks=2).succeeded()
    assert "<gather torch.bfloat16>" in output
    assert "<gather torch.float32>" not in output
    assert "<scatter torch.float32>" in output
    assert "<scatter torch.bfloat16>" not in output
    assert curves(tmp_path / "fsdp") == pytest.approx(curves(tmp_path / "ddp"), rel=0.02)
    assert commands.differing_tensors(tmp_path / "fsdp", tmp_path / "checkpointed") == []
