"""Text from elsewhere, made safe to write: users' names in Markdown and LaTeX, and W&B's messages."""

import os
import re

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "×": r"$\times$", "–": "--"}
_LATEX |= {"≤": r"$\leq$", "∞": r"$\infty$", "†": r"$^\dagger$", "‡": r"$^\ddagger$"}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho - sigma tau upsilon phi chi"
_LATEX |= {chr(0x3B1 + place): f"$\\{name}$" for place, name in enumerate(f"{_GREEK} psi omega".split()) if name != "-"}
_LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}"} | {character: f"\\{character}" for character in "&%$#_{}"}


def for_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def for_markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and is common in names.
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def without_key(message: object) -> str:
    """Return the message with anything that looks like a W&B key starred out."""
    text = str(message)
    if key := os.environ.get("WANDB_API_KEY"):
        text = text.replace(key, "***")
    return re.sub(r"wandb_v\d_\w+|\b[0-9a-f]{40}\b", "***", text)
