"""Run by test_gpu.py. Two processes train with DDP, and then with replayed steps and their one collective.

With a GPU both use it, over Gloo. Without one the graphs are stand-ins, which repeat the recorded operations.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

import ltood
from ltood import methods
from ltood.methods.engine import cuda_graphs
from tests.stand_in_gpu import StandInGraph

GPU = torch.cuda.is_available()
if not GPU:
    torch.cuda.Stream = torch.cuda.current_stream = lambda: SimpleNamespace(wait_stream=lambda stream: None)
    torch.cuda.stream = lambda stream: nullcontext()
    torch.cuda.CUDAGraph, torch.cuda.graph = StandInGraph, lambda graph, **options: graph
    cuda_graphs._obstacle = lambda method, trainer: None


def weights(kind, cuda_graph, **options):
    torch.manual_seed(0)
    method = kind(backbone="narrow", backbone_args={"widths": [8, 16]}, image_size=16, cuda_graph=cuda_graph, **options)
    data = ltood.LongTailData(train="digits:train", test="digits:test", aux="photos:val", batch_size=16)
    device = torch.device("cuda:0" if GPU else "cpu")
    strategy = DDPStrategy(parallel_devices=[device] * 2, process_group_backend="gloo", find_unused_parameters=True)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator=device.type, strategy=strategy, max_steps=8, deterministic=True, **quiet)
    trainer.fit(method, datamodule=data)
    return torch.nn.utils.parameters_to_vector(p.contiguous() for p in method.parameters()), trainer.is_global_zero


for kind, options in [(methods.PCERM, {}), (methods.PASCL, {"stage2_share": 0.4})]:
    (ordinary, is_first), (replayed, _) = (weights(kind, cuda_graph, **options) for cuda_graph in (False, True))
    if is_first:
        print("equal" if torch.allclose(ordinary, replayed, atol=1e-5) else (ordinary - replayed).abs().max())
