"""A DINOv2 backbone in 8-bit arithmetic, run by ONNX Runtime on the CPU.

The graph is written out here, which takes a fraction of a second. Tracing and quantising the torch module would add
ten seconds or more to every `predict`. It takes one image at a time, because each product scales its input by that
input's range, and a score must depend on its own image alone.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from timm.layers import Mlp
from timm.models import VisionTransformer
from torch import Tensor, nn

from ltood.data.preprocessing import Preprocessing

if TYPE_CHECKING:
    import onnx

OPSET = 20
PLACEHOLDER = "Int8Backbone"  # stands for the graph while the rest of a model is exported
LEVELS = 63  # of a weight, on each side of zero. With more, AVX2's sums of two products can overflow.


def has_int8_form(name: str, backbone: Any) -> bool:
    """Return whether a backbone is one of timm's DINOv2 models, with the plain blocks that the graph spells out."""
    if "dinov2" not in name or type(backbone) is not VisionTransformer or backbone.global_pool != "token":
        return False
    block: Any = backbone.blocks[0]
    return type(block.mlp) is Mlp and hasattr(block.ls1, "gamma") and not backbone.dynamic_img_size


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a linear layer's weight as whole numbers, and what one of them is worth in each row.

    >>> quantised(torch.tensor([[6.3, -2.04]]))
    (tensor([[ 63, -20]], dtype=torch.int8), tensor([0.1000]))
    """
    step = (weight.abs().amax(1) / LEVELS).clamp(min=1e-12)
    return (weight / step[:, None]).round().to(torch.int8), step


@torch.no_grad()
def round_weights(backbone: nn.Module) -> None:
    """Give torch's own backbone the weights that the int8 graph has."""
    for layer in backbone.modules():
        if isinstance(layer, nn.Linear):
            levels, step = quantised(layer.weight)
            layer.weight.copy_(levels * step[:, None])


class _Graph:
    """Collects the nodes and constants of an ONNX graph. `graph.Add(a, b)` adds a node and returns its output."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __getattr__(self, operator: str) -> Any:
        from onnx import helper

        def add(*inputs: object, outputs: int = 1, **attributes: Any) -> str | list[str]:
            names = [f"int8.{len(self.nodes)}.{place}" for place in range(outputs)]
            self.nodes.append(helper.make_node(operator, list(map(self._name, inputs)), names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def _name(self, value: object) -> str:
        from onnx import numpy_helper

        if isinstance(value, str):
            return value
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, f"int8.constant.{len(self.constants)}"))
        return self.constants[-1].name

    def linear(self, x: str, layer: nn.Linear, factor: Tensor | float = 1.0) -> str:
        """Add `factor * layer(x)`, as the nodes that ONNX Runtime fuses into one integer product."""
        weight, step = quantised(layer.weight)
        levels, scale, zero = self.DynamicQuantizeLinear(x, outputs=3)
        sums = self.Cast(self.MatMulInteger(levels, weight.T, zero, torch.zeros_like(weight[:, 0])), to=1)
        return self.Add(self.Mul(sums, self.Mul(scale, step * factor)), layer.bias * factor)

    def norm(self, x: str, layer: nn.LayerNorm) -> str:
        return self.LayerNormalization(x, layer.weight, layer.bias, epsilon=layer.eps)

    def tokens(self, image: str, model: Any, preprocessing: Preprocessing) -> str:
        """Add the steps from a uint8 image (3, S, S) to the first block's input (T, d)."""
        mean, std = (255 * torch.tensor(one)[None, :, None, None] for one in (preprocessing.mean, preprocessing.std))
        pixels = self.Div(self.Sub(self.Cast(self.Unsqueeze(image, [0]), to=1), mean), std)
        embedding, width = model.patch_embed, model.embed_dim
        maps = self.Conv(pixels, embedding.proj.weight, embedding.proj.bias, strides=embedding.patch_size)
        patches = self.Pad(self.Transpose(self.Reshape(maps, [width, -1])), [model.num_prefix_tokens, 0, 0, 0])
        return self.Add(patches, model._pos_embed(model.cls_token.new_zeros(1, embedding.num_patches, width))[0])

    def block(self, x: str, block: Any, is_last: bool) -> str:
        """Add one block. Of the last one's output only the class token is read, so only that is worked out."""
        attention, width = block.attn, block.attn.proj.in_features
        on_queries = torch.where(torch.arange(3 * width) < width, attention.scale, 1.0).to(block.ls1.gamma)
        joined = self.linear(self.norm(x, block.norm1), attention.qkv, on_queries)
        heads = self.Reshape(joined, [0, 3 * attention.num_heads, -1])
        queries, keys, values = self.Split(self.Transpose(heads, perm=[1, 0, 2]), outputs=3, num_outputs=3)
        if is_last:
            x, queries = self.Slice(x, [0], [1], [0]), self.Slice(queries, [0], [1], [1])
        mixed = self.MatMul(self.Softmax(self.MatMul(queries, self.Transpose(keys, perm=[0, 2, 1]))), values)
        mixed = self.Reshape(self.Transpose(mixed, perm=[1, 0, 2]), [-1, width])
        x = self.Add(x, self.linear(mixed, attention.proj, block.ls1.gamma))
        hidden = self.Gelu(self.linear(self.norm(x, block.norm2), block.mlp.fc1))
        return self.Add(x, self.linear(hidden, block.mlp.fc2, block.ls2.gamma))


class Int8Backbone:
    """The function from uint8 images (N, 3, S, S) to a backbone's output (N, d) and one block's tokens (N, T, d).

    It reads the weights when it is first called. It is no module, and nothing of it is saved.
    """

    def __init__(self, model: Any, preprocessing: Preprocessing, middle: str) -> None:
        self.model = model
        self.preprocessing = preprocessing
        self.middle = middle
        self._session: Any = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_session": None}

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_exporting():
            count, width = images.shape[0], self.model.embed_dim
            tokens = self.model.num_prefix_tokens + self.model.patch_embed.num_patches
            last, middle = torch.onnx.ops.symbolic_multi_out(
                f"ltood::{PLACEHOLDER}",
                [images],
                dtypes=[torch.float32] * 2,
                shapes=[[count, width], [count, tokens, width]],
                version=1,
            )
            return last, middle
        session = self._session = self._session or self._start()
        pixels = (images * 255).round().to(torch.uint8) if images.is_floating_point() else images
        singles = np.ascontiguousarray(pixels.numpy(force=True))[:, None]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # which is quicker than threads inside a product
            outputs = list(pool.map(lambda one: session.run(None, {"images": one}), singles))
        last, middle = (torch.from_numpy(np.concatenate(part)).to(images.device) for part in zip(*outputs, strict=True))
        return last, middle

    def node(self, images: str, outputs: list[str]) -> "onnx.NodeProto":
        """Return the whole backbone as one ONNX node, which loops over the images."""
        from onnx import TensorProto, helper

        graph, middle = _Graph(), ""
        with torch.no_grad():
            x = graph.tokens("int8.image", self.model, self.preprocessing)
            for index, block in enumerate(self.model.blocks):
                x = graph.block(x, block, is_last=index == len(self.model.blocks) - 1)
                middle = graph.Identity(x) if f"blocks.{index}" == self.middle else middle
            last = graph.Reshape(graph.norm(x, self.model.norm), [-1])
        size = self.preprocessing.size
        image = helper.make_tensor_value_info("int8.image", TensorProto.UINT8, [3, size, size])
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (last, middle)]
        body = helper.make_graph(graph.nodes, "int8", [image], results, graph.constants)
        return helper.make_node("Scan", [images], outputs, body=body, num_scan_inputs=1)

    def _start(self) -> Any:
        import onnxruntime
        from onnx import TensorProto, helper

        images = helper.make_tensor_value_info("images", TensorProto.UINT8, [None] * 4)
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("last", "middle")]
        graph = helper.make_graph([self.node("images", ["last", "middle"])], "backbone", [images], results)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
