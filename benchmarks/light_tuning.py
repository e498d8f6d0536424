"""Does tuning the backbone's last block beat the frozen head? It looks at validation data only.

    python benchmarks/light_tuning.py TRAIN VAL OOD_VAL

As in LIFT (Shi et al., 2024), the head starts from a good solution and a small part of the backbone is tuned with logit
adjustment. Only the class token leaves the last block, so that block's input is computed once and kept in memory.
"""

import copy
import sys

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ltood
from ltood.data.loading.loaders import EvalLoader
from ltood.methods import Frozen
from ltood.models.probe import fit_probe, log_prior_of

EPOCHS = 5
RATES = (1e-5, 1e-4)


def class_token(block: nn.Module, norm: nn.Module, tokens: Tensor) -> Tensor:
    """What timm's block and final norm give for the first token, at length 25."""
    attention = block.attn
    width = tokens.shape[-1]
    normed = block.norm1(tokens)
    query = F.linear(normed[:, :1], attention.qkv.weight[:width], attention.qkv.bias[:width])
    key, value = F.linear(normed, attention.qkv.weight[width:], attention.qkv.bias[width:]).chunk(2, -1)
    heads = (part.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for part in (query, key, value))
    x = tokens[:, 0] + block.ls1(attention.proj(F.scaled_dot_product_attention(*heads).flatten(1)))
    return 25 * F.normalize(norm(x + block.ls2(block.mlp(block.norm2(x)))))


def main() -> None:
    torch.manual_seed(0)
    train, val, ood_val = sys.argv[1:]
    method = Frozen()
    method.prepare(ltood.LongTailData(train=train, val=val, ood_val={"unknown": ood_val}))
    splits, model = method.splits, method.classifier.eval()
    last, norm = model.backbone.blocks[-1], model.backbone.norm
    kept: list[Tensor] = []
    last.register_forward_pre_hook(lambda block, inputs: kept.append(inputs[0]))
    tokens = {}
    with torch.no_grad():
        for key, images in splits.by_key().items():
            kept.clear()
            features = torch.cat(
                [model.embed(b.images) for b in EvalLoader(images, model.preprocessing, model.mean.device)]
            )
            tokens[key] = torch.cat(kept)
            torch.testing.assert_close(class_token(last, norm, tokens[key][:4]), features[:4], rtol=1e-3, atol=1e-3)
            if key == "train":
                labels = torch.from_numpy(images.labels)
                weight, bias = fit_probe(features, labels, splits.num_classes, tau=1, decay=1e-3)
    offsets = log_prior_of(labels, splits.num_classes)

    @torch.no_grad()
    def report(title: str, block: nn.Module, head: nn.Linear) -> None:
        known, unknown = (head(class_token(block, norm, tokens[key])).double() for key in ("val", "ood_val_unknown"))
        accuracy = 100 * (known.argmax(1).numpy() == splits.val.labels).mean()
        auroc = ltood.ood_metrics(-known.softmax(1).amax(1), -unknown.softmax(1).amax(1))["auroc"]
        print(f"{title}: accuracy {accuracy:.1f}, AUROC of msp {auroc:.1f}", flush=True)

    start = model.head.linear
    start.load_state_dict({"weight": weight, "bias": bias})
    report("frozen", last, start)
    for rate in RATES:
        block, head = copy.deepcopy(last).requires_grad_(True), copy.deepcopy(start)
        optimizer = torch.optim.AdamW([*block.parameters(), *head.parameters()], rate)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=EPOCHS * -(-len(labels) // 32))
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(labels)).split(32):
                optimizer.zero_grad()
                logits = head(class_token(block, norm, tokens["train"][rows]))
                loss = nn.functional.cross_entropy(logits + offsets, labels[rows])
                (loss + 1e-3 * head.weight.square().sum()).backward()
                optimizer.step()
                schedule.step()
        report(f"last block at {rate:g}", block, head)


if __name__ == "__main__":
    main()
