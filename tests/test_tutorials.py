"""The tutorials, followed by their commands alone, give the output that they show."""

import os
import re
import shutil

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from tests.support import ROOT, started

# What may differ with the machine and the photos, besides numbers. Each becomes "#".
VARIABLE = re.compile(
    r"""
    [-+−]?\d+(?:[.,]\d+)*(?:e-\d+)?
    | (?<=AUROC\ of\ )\w+ | ^\w+(?=\ decides)  # the default detector
    | (?<=Most\ often\ rejected:\ ).* | (?<=^Next:\ ).* | (?<=^True\ The\ images\ differ).*
    | (?<=^[A-Z][a-z]{3})[a-z]*\ .*→.*        # a class before and after
    | (?<=\.jpg)[,:].*                         # a photo's answer
    | (?<=^Timed\ on\ ).* | (?:better|worse|unclear)$
    | ---+
    """,
    re.M | re.X,
)


def shape(page):
    """The words of each block. Their places depend on the widths of the numbers, by which a wide table is divided."""
    return [set(block.split()) for block in VARIABLE.sub("#", page.replace("(default)", "")).split("```")]


def check(name, folder):
    """Follow a tutorial in a new process, as its plug-ins would stay registered in this one."""
    page, copy = ROOT / "docs/tutorials" / name, folder / name
    with started("-m", "tests.tutorials", page, "--output", copy, "--folder", folder) as process:
        output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output
    assert shape(copy.read_text()) == shape(page.read_text()), "To renew the page, see CONTRIBUTING.md"


@pytest.mark.slow
def test_the_research_tutorial_ends_in_a_pdf(tmp_path):
    if not shutil.which("pdflatex") and not os.environ.get("CI"):
        pytest.skip("no pdflatex")
    check("research.md", tmp_path)
    paper = tmp_path / "runs/paper"
    assert len(list(paper.glob("study/*/results.json"))) == 8
    assert (paper / "paper.pdf").read_bytes().startswith(b"%PDF")
    assert not re.findall(r".*(?:Overfull|undefined|too large).*", (paper / "paper.log").read_text())


@pytest.mark.slow
def test_the_photo_tutorial(tmp_path):
    try:  # with the hub's own client, so that no fault of ltood's can cause a skip
        hf_hub_download("timm/vit_small_patch14_dinov2.lvd142m", "model.safetensors")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"Hugging Face's own client cannot get the weights ({type(error).__name__})")
    check("photos.md", tmp_path)


def test_a_shape_leaves_out_the_numbers_and_keeps_the_words():
    assert shape("hpm    96.25  -1.5\n-----") == shape("hpm 100.00 +12.0\n---")
    assert shape("hpm 96.25") not in (shape("msp 96.25"), shape("hpm 96.25\nNote: x"))
