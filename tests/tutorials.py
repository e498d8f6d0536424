"""Runs a tutorial as a reader does, and writes it again with the output that its commands gave.

    python -m tests.tutorials docs/tutorials/research.md

Each `sh` or `python` block is run, and a `text` block straight after it holds its standard output. ltood's commands
run in this process, which spares each the import of torch. The runs of a study are processes of their own, as ever.
"""

import argparse
import io
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

from PIL import Image

from tests.support import ltood_in_process, noise

STEP = re.compile(
    r"^(?P<block>```(?P<language>sh|python)\n(?P<code>.*?)^```\n)(?P<shown>\n```text\n.*?^```\n)?", re.M | re.S
)
COMMAND = re.compile(r".*<<'EOF'\n(?s:.*?)\nEOF|(?:.*\\\n)*.+")
KNOWN = {"Apple": 36, "Milk": 30, "Banana": 24, "Pepper": 12}
UNKNOWN = ("Garlic", "Lime", "Zucchini")


def lay_out_photos():
    """Make the tutorial's folders: from the groceries if LTOOD_REFERENCE_DATA is set, or else of tinted noise."""
    wanted = [(f"train/{name}", [f"photos/{name}/{i}.jpg" for i in range(count)]) for name, count in KNOWN.items()]
    wanted[1][1].insert(9, "photos/Apple/36.jpg")  # a photo of milk
    wanted += [
        (f"test/{name}", [f"test/{name}/{i}.jpg" for i in range(6)] + [f"new_photos/{name.lower()}.jpg"])
        for name in KNOWN
    ]
    wanted += [("train/Lemon", [f"Lemon/{i}.jpg" for i in range(12)])]
    wanted += [(f"ood/{name}", [f"new_photos/{name.lower()}.jpg"]) for name in UNKNOWN]
    for number, (source, files) in enumerate(wanted):
        for file in files:
            Path(file).parent.mkdir(parents=True, exist_ok=True)
        if data := os.environ.get("LTOOD_REFERENCE_DATA"):
            photos = sorted(Path(data, "groceries", source).glob("*.jpg"))
            for file, photo in zip(files, photos[:: len(photos) // len(files)], strict=False):
                shutil.copy(photo, file)
        else:
            pattern = noise(sum(Path(source).name.encode()), 3, 3).resize((96, 96))
            for i, file in enumerate(files):
                Image.blend(pattern, noise(100 * number + i, 8, 8).resize((96, 96)), 0.3).save(file)


def run_command(command):
    words = shlex.split(command.replace("\\\n", ""), comments=True) if "<<" not in command else []
    match words:
        case ["ltood", name, *args] | ["python", "train.py" | "evaluate.py" as name, *args]:
            assert ltood_in_process(name.removesuffix(".py"), *args) == 0, command
        case ["cd", folder]:
            os.chdir(folder)
        case ["export", setting]:
            os.environ.update([setting.split("=")])
        case _:
            done = subprocess.run(["bash", "-c", command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
            assert done.returncode == 0, f"{command}\n{done.stdout}"
            print(done.stdout, end="")


def followed(page, folder):
    """Return a tutorial with the output that it gives in an empty folder."""
    names = {}

    def run_step(step):
        with redirect_stdout(io.StringIO()) as printed:
            if step["language"] == "python":
                exec(step["code"], names)
            else:
                for command in COMMAND.findall(step["code"]):
                    run_command(command)
        output = re.sub(r" +$", "", printed.getvalue().replace(f"{Path.cwd()}/", ""), flags=re.M).strip("\n")
        return step["block"] + (f"\n```text\n{output}\n```\n" if step["shown"] else "")

    with chdir(folder):
        if "new_photos" in page:
            lay_out_photos()
        return STEP.sub(run_step, page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--output", type=Path, help="where to write it; by default in place")
    parser.add_argument("--folder", help="an empty folder to work in, which is kept")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LTOOD_CACHE"] = scratch  # as on a first use
        page = followed(args.page.read_text(), args.folder or scratch)
    (args.output or args.page).write_text(page)
