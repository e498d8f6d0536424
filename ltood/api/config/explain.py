"""jsonargparse's errors as one clear line. Its own list every type of a union that it tried."""

import re
from collections.abc import Iterable

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from ltood.errors import InputError, unknown
from ltood.methods.engine.learner import Learner

_CLASS = r"""(?:dot import path string:|Problem with given class_path|Import path) '?([\w.]+)"""
_KEY = r"""(?:arguments: --|[Oo]ption '|[Kk]ey '|accept option ')([\w.+]+)"""
_INSIDE_CLASS = r"""(?s)given class_path '[\w.]+':\s+Parser key "([\w.]+)":(.*?)(?:\n {,4}\S|$)"""


def one_line(message: str) -> str:
    line = " ".join(message.split())
    return line if len(line) < 500 else f"{line[:300]} ... {line[-180:]}"


def first_cause(error: BaseException) -> BaseException:
    """Return what a constructor raised, from under the parser's own errors."""
    while not isinstance(error, InputError) and (cause := error.__cause__ or error.__context__):
        error = cause
    return error


def _subclass_names(kind: type[object]) -> list[str]:
    return [name for child in kind.__subclasses__() for name in (child.__name__, *_subclass_names(child))]


def explained(message: str, keys: Iterable[str]) -> InputError:
    """Return a parser's error as one clear line. `keys` are the dotted options that exist."""
    option = re.search(r"""Parser key "([\w.+]+)\"""", message)
    where = f"{option[1]}: " if option else ""
    key = re.search(_KEY, message)
    if key and re.search("nrecognized|not accept|not expected|not accepted", message):
        name = key[1].replace("init_args.", "")
        known = [option.replace("init_args.", "") for option in keys]
        sections = [option.split(".")[0] for option in known]
        if "arguments: --" not in message:  # a nested parser reports only the last parts of the key
            known = [".".join(option.split(".")[-1 - name.count(".") :]) for option in known]
        if name in known and (chosen := re.search(_CLASS, message)):  # the default class has it
            return InputError(f"{where}{chosen[1].rpartition('.')[2]} has no option '{name}'.")
        return InputError(f"{where}{unknown('key', name, known + sections, show_all=False)}")
    if (name := re.search(_CLASS, message)) and re.search(
        "dot import path|No module|no attribute|not correspond", message
    ):
        kind = Learner if "model" in where or not where else Logger if "logger" in where else Callback
        known = [known for known in _subclass_names(kind) if not known.startswith("_")]
        hint = unknown("class", name[1].rpartition(".")[2], known, show_all=False)
        return InputError(f"{where}{hint} For a class in a file of your own, pass --plugin FILE.")
    if option and (inner := re.search(_INSIDE_CLASS, message)):
        return explained(f'Parser key "{option[1]}.{inner[1]}":{inner[2]}', keys)
    if "Union" in message:
        causes = re.findall(r"^\s*- (.+)$", message, re.MULTILINE)
        causes = [cause.split(". Got value")[0] for cause in causes if "NoneType" not in cause and "Union" not in cause]
        given = re.search(r"Given value: (.*)", message)
        cause = re.sub(r"<class '(\w+)'>", r"\1", causes[-1]) if causes else "it has the wrong type"
        return InputError(one_line(f"{where}{given[1] if given else 'the value'} is not valid. {cause}"))
    return InputError(one_line(re.sub(r"<class '(\w+)'>", r"\1", message)))
