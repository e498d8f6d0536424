"""Short help for the commands whose full help comes from signatures, and so has to wait for torch."""

COMMANDS = {
    "train": "Train a model, then evaluate the detectors on it",
    "evaluate": "Evaluate a checkpoint or a feature bank",
    "extend": "Add detectors, OOD sets or a cost to finished runs",
    "compare": "Train several methods over seeds, and report on them together",
    "predict": "Classify new images, and accept or reject each",
    "export": "Write a run's model, detector and threshold as one ONNX or torch.export file",
    "report": "Compare finished runs in one HTML file",
    "dashboard": "Create or update a W&B workspace",
    "doctor": "Check devices, data and W&B without training",
}

_CONFIG = """\
  --config FILE            YAML file, or a shipped one by name (demo, frozen, cifar100_lt, methods/pascl).
                           Later files and flags override earlier ones.
  --data.train SOURCE      A folder, CSV file, image list, Parquet file or standard set; also --data.test, --data.val
  --data.ood SETS          Such as '{svhn: svhn, mine: photos/}'
  --trainer.devices N      Devices a node; Lightning's other trainer options work too
  --plugin FILE            A Python file with your own detectors, methods or backbones
"""
_EVALUATION = """\
  --output DIR             The run's folder
  --detectors LIST         all, or such as '[energy, {name: hpm, ridge: 1.0e-4}]'
  --tune true              Choose the detectors' parameters on val and ood_val
  --keep PERCENT           Share of ID images that the threshold accepts (95)
  --save_features BOOL     Whether to keep bank.npz; by default it is kept up to 1 GB
  --wandb.mode MODE        auto, online, offline or disabled
"""
_MORE = """\
  --print_config           Show the resolved config and stop
  --help_all               Every option"""

HELP = {
    "train": f"""usage: ltood train --config FILE [--config FILE ...] --output DIR [options]

{COMMANDS["train"]}. The same command again continues an unfinished run.

{_CONFIG}{_EVALUATION}\
  --model.backbone NAME    Any timm model; --model.pretrained true starts from its weights
  --trainer.max_epochs N   The schedule and every stage stretch to fit
  --seed_everything N      The seed (0)
  --every_n_epochs N       Also evaluate on val and ood_val this often
  --checkpoint_seconds S   Time between checkpoints (120)
{_MORE}""",
    "evaluate": f"""usage: ltood evaluate (--checkpoint FILE --config FILE | --features FILE) --output DIR [options]

{COMMANDS["evaluate"]}.

  --checkpoint FILE        A file, a folder, a URL, or the name of a timm or Hugging Face model
  --preprocessing VALUE    auto, or such as '{{mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}}'
  --weights NAME           Which of a file's state dicts to use, such as ema
  --network FILE.py:NAME   Your own module to load the weights into; with --network_args
  --classes LIST           The names of the checkpoint's outputs, if it has none and their order differs
  --format NAME            Where the keys leave a doubt: pascl, pascl_aux, eat, cocl, adaptod, patt,
                           openood, oe, timm, torchvision
  --backbone NAME          The model that a plain state dict belongs to
  --sha256 HASH            The checkpoint's checksum
  --mirror true|false      Predict the class from each image and its mirror; by default as the checkpoint says
  --method NAME            What tables call the model; checkpoints of one name count as seeds
  --features FILE          A bank.npz, in place of a checkpoint and images
  --train_seconds S        The training's cost, for LES; with --train_devices and --train_device_name
{_CONFIG}{_EVALUATION}{_MORE}""",
    "doctor": f"""usage: ltood doctor --config FILE [--config FILE ...] [options of train]

{COMMANDS["doctor"]}, and find images that the sets share.

{_CONFIG}{_MORE}""",
}


def overview() -> str:
    lines = "".join(f"  {name:<11}{summary}\n" for name, summary in COMMANDS.items())
    return f"usage: ltood COMMAND [--help]\n\nOOD detection on long-tailed images.\n\n{lines}"
