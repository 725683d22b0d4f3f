"""Where an NPU would run each call, according to torch_npu's list of operators. torch_npu is not imported."""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import yaml

from nbpkg.errors import Error, describe
from nbpkg.model_check.sweep.call import OperatorCall, Signature
from nbpkg.results.sharing import redact
from nbpkg.runtime import private, ranks
from nbpkg.runtime.deviations import (
    DEVIATIONS,
    DIFFERENT,
    FALLBACK,
    UNKNOWN,
    UNSUPPORTED,
    Deviation,
    deviation_of,
)
from nbpkg.runtime.files import PathLike, as_path, atomic_write, cache_folder

NATIVE, DECOMPOSED = "native", "decomposed"
_ArgsAndKwargs = tuple[Sequence[Any], Mapping[str, Any]]

_LIST, _VERSION = "csrc/aten/npu_native_functions_by_codegen.yaml", "version.py"
_RELEASE = "2.13.0"  # the one to download
_PIP = f"-m pip download torch-npu=={_RELEASE} --no-deps --python-version=3.11 --retries=1"
_MAX_BYTES = 8 * 2**20
_SECTIONS = {  # of the list: the namespace of their operators, and where those run
    "supported": ("aten", NATIVE),
    "autograd": ("aten", NATIVE),
    "custom": ("npu", NATIVE),
    "tocpu": ("aten", FALLBACK),
    "unsupported": ("aten", UNKNOWN),
}
_COMPOSITE_KEYS = [  # in the order in which the dispatcher prefers them
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
]

# torch selects these by device, so an NPU never gets them.
_FOR_OTHER_DEVICES = re.compile(r"aten::.*(mkldnn|cudnn|miopen|_for_cpu|_mps).*")
# What common composites call, for when there are no arguments to run them on.
_PARTS = {
    "_unsafe_view": ["view"],
    "full_like": ["empty_like", "fill_.Scalar"],
    "masked_fill.Scalar": ["clone", "masked_fill_.Scalar"],
    "masked_fill.Tensor": ["clone", "masked_fill_.Tensor"],
    "mvlgamma": ["lgamma_"],
    "new_empty": ["empty.memory_format"],
    "new_full": ["empty.memory_format", "fill_.Scalar"],
    "new_ones": ["empty.memory_format", "fill_.Scalar"],
    "new_zeros": ["empty.memory_format", "zero_"],
    "scalar_tensor": ["empty.memory_format", "fill_.Scalar"],
    "select_backward": ["zeros", "copy_"],
    "slice_backward": ["zeros", "copy_"],
    "zeros_like": ["empty_like", "zero_"],
}
# Operators that torch uses only under a dispatch mode, or only on the CPU, with those that an NPU gets instead.
_NPU_EQUIVALENT = {
    "aten._ctc_loss.Tensor": "aten._ctc_loss.default",
    "aten._ctc_loss_backward.Tensor": "aten._ctc_loss_backward.default",
    "aten._weight_norm_interface.default": "aten._weight_norm.default",
    "aten._weight_norm_interface_backward.default": "aten._weight_norm.default",
}
# The composites that torch_npu lists, but one of whose parts it does not. A test tries all the others.
_PARTLY_LISTED = (
    "inverse inverse.out linalg_cholesky linalg_cholesky.out slogdet repeat_interleave.self_Tensor"
)


@dataclass(frozen=True)
class Support:
    """What one release of torch_npu implements. Operators are named as in a schema: `aten::add.Tensor`."""

    source: str  # its name and version
    listed: Mapping[str, str]

    def of(self, operator: str, call: _ArgsAndKwargs | None = None) -> str:
        """Returns "native", "decomposed", "cpu fallback", "unsupported" or "unknown".

        Args:
            operator: As `str` names an overload, such as "aten.addmm.default".
            call: Its arguments and keywords. Where the name does not tell what the operator is made of, it
                is run once on copies of them on the CPU, and the operators that it calls decide.
        """
        name = _schema_name(operator)
        answer = self._by_name(name, call)
        if answer is not None or call is None:
            return answer or UNKNOWN
        with private.without_modes(), torch.random.fork_rng(devices=[]), torch.inference_mode():
            try:
                with torch.autocast("cpu", enabled=False):
                    args, kwargs = private.tree_map(_copy_to_cpu, (tuple(call[0]), dict(call[1])))
                    return self._trace(overload_named(name), args, kwargs)[0]
            except Exception:  # a custom kernel may raise anything, and the verdict names what is unknown
                return UNKNOWN

    def _by_name(self, name: str, call: _ArgsAndKwargs | None = None) -> str | None:
        """Returns None for a composite that has to be run to see what it calls."""
        if name in self.listed:
            known = deviation_of(overload_named(name), *(call or ()))
            return known.kind if known and known.kind != DIFFERENT else self.listed[name]
        namespace, _, short = name.partition("::")
        operator = overload_named(name)
        if operator is None or _FOR_OTHER_DEVICES.fullmatch(name) or "c10d" in namespace:
            return UNKNOWN
        if namespace != "aten":
            if private.has_kernel(name, "PrivateUse1"):
                return NATIVE
            return None if _composite_key(name) else UNKNOWN
        if _composite_key(name) is None:
            return FALLBACK if private.has_kernel(name, "CPU") else UNKNOWN
        if _only_views(operator):
            return DECOMPOSED
        parts = [_delegates()[short]] if short in _delegates() else _PARTS.get(short, [])
        answers = [self._by_name(f"aten::{part}", call if short in _delegates() else None) for part in parts]
        return _worst(answers) if answers and None not in answers else None

    def _trace(self, operator: Any, args: Any, kwargs: Any) -> tuple[str, Any]:
        """Runs a composite. Returns where the operators that it calls would run, and its result."""
        name = _schema_name(str(operator))
        with _Tracer(self) as tracer:
            result = private.call_kernel(operator, _composite_key(name) or "", args, kwargs)
        answers = [answer for _, answer in tracer.seen]
        if not name.startswith("aten::") and not _computes_with_operators([part for part, _ in tracer.seen]):
            answers.append(UNKNOWN)
        return _worst(answers), result


class _Tracer(private.TorchDispatchMode):
    """Lists each operator with where it would run. In inference mode, composites reach it undecomposed."""

    def __init__(self, support: Support) -> None:
        super().__init__()
        self.support = support
        self.seen: list[tuple[Any, str]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _schema_name(str(func))
        if "c10d" in name:
            raise Error("A collective that one rank runs again would hang.")
        answer = self.support._by_name(name, (args, kwargs))
        if answer is None:
            answer, result = self.support._trace(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self.seen.append((func, answer))
        return result


def _worst(answers: Collection[str | None]) -> str:
    """Returns where a composite would run, given where its parts would."""
    return next((answer for answer in (UNSUPPORTED, FALLBACK, UNKNOWN) if answer in answers), DECOMPOSED)


def _schema_name(operator: str) -> str:
    return operator.removesuffix(".default").replace(".", "::", 1)


def overload_named(name: str) -> Any:
    """Returns the operator, or None if torch's dispatcher has none of that name."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    try:
        private.has_kernel(name, "CPU")
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    except (AttributeError, RuntimeError):
        return None


def _composite_key(name: str) -> str | None:
    return next((key for key in _COMPOSITE_KEYS if private.has_kernel(name, key)), None)


def _only_views(operator: Any) -> bool:
    """Returns whether it changes only sizes and strides. Those like `to` and `reshape` may also copy."""
    may_copy = _composite_key(_schema_name(str(operator))) == "CompositeImplicitAutograd"
    return (operator.is_view and not may_copy) or torch.Tag.inplace_view in operator.tags


def _computes_with_operators(parts: list[Any]) -> bool:
    """Returns False where a custom operator may run an opaque kernel, as in NumPy or Triton."""
    takes_outside_values = any(re.match(r"aten\.((new_)?empty|lift_fresh)", str(part)) for part in parts)
    only_prepares = all(
        part.is_view or re.match(r"aten\.((new_)?(zeros|ones|full)|clone)", str(part)) for part in parts
    )
    return not (takes_outside_values or only_prepares)


def _copy_to_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if value.is_meta else value.detach().to("cpu", copy=True)
    if isinstance(value, type(torch.default_generator)):
        return torch.Generator()
    return torch.device("cpu") if isinstance(value, torch.device) else value


@cache
def _delegates() -> dict[str, str]:
    """Returns, for each of torch's structured operators, the `out` form that does its work."""
    table = Path(torch.__file__).parents[1] / "torchgen/packaged/ATen/native/native_functions.yaml"
    entries = table.read_text(encoding="utf-8").split("\n- func: ")[1:] if table.is_file() else []
    return {
        entry.partition("(")[0]: found[1]
        for entry in entries
        if (found := re.search(r"^  structured_delegate: (\S+)", entry, re.MULTILINE))
    }


def read_support(torch_npu: PathLike | None) -> Support | None:
    """Reads a wheel or an unpacked folder. None is the installed torch_npu, which "auto" downloads if absent."""
    if torch_npu in (None, "auto"):
        torch_npu = _installed() or (_downloaded() if torch_npu else None)
    if torch_npu is None:
        return None
    path = as_path(torch_npu)
    if not path.exists():
        raise Error(f"{path} does not exist. `torch_npu` is a wheel of torch_npu, or its unpacked folder.")
    listed = _parse_list(_read_member(path, _LIST), path)
    found = re.search(r"__version__\s*=\s*['\"]((\d+\.\d+)[\w.+]{0,40})['\"]", _read_member(path, _VERSION))
    if found is None:
        raise Error(f"{path} is damaged: its {_VERSION} names no version.")
    here = ".".join(torch.__version__.split(".")[:2])
    caveat = f" (it is for torch {found[2]}, and torch {here} chose these operators)"
    return Support(f"torch_npu {found[1]}{caveat if found[2] != here else ''}", listed)


def _installed() -> Path | None:
    try:
        spec = find_spec("torch_npu")
    except ValueError:  # a stub in sys.modules
        return None
    return Path(spec.origin).parent if spec and spec.origin and spec.submodule_search_locations else None


def _downloaded() -> Path:
    """Returns a wheel in the cache, where pip puts it the first time. It is only read, so any platform's will do."""
    wheel = cache_folder("wheels") / f"torch_npu-{_RELEASE}.whl"
    if not zipfile.is_zipfile(wheel):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *_PIP.split(), "--platform=manylinux_2_28_x86_64", "-d", folder]
            pip = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if pip.returncode:  # pip's last line blames the version, even if the connection failed
                broken = re.search(r"connection broken by '(\w+)", pip.stderr)
                cause = f"it cannot reach the package index ({broken[1]})" if broken else pip.stderr.strip()
                raise Error(
                    f"pip cannot download torch_npu {_RELEASE}: {redact(cause)[-300:].rstrip('.')}. Pass a wheel of "
                    "it as `torch_npu=`, or `torch_npu=None` to go without the `npu` column."
                )
            with atomic_write(wheel) as draft:
                shutil.copyfile(next(Path(folder).glob("*.whl")), draft)
    return wheel


def _read_member(path: Path, name: str) -> str:
    """Returns the text of one of the package's files."""
    try:
        if path.is_dir():
            package = path / "torch_npu" if (path / "torch_npu").is_dir() else path
            with (package / name).open("rb") as file:
                content = file.read(_MAX_BYTES + 1)
        elif path.is_file():
            with zipfile.ZipFile(path) as wheel, wheel.open(f"torch_npu/{name}") as member:
                content = member.read(_MAX_BYTES + 1)
        else:
            raise FileNotFoundError
    except (KeyError, FileNotFoundError, NotADirectoryError):
        raise Error(f"{path} is not a wheel or folder of torch_npu 2.7 or later: it has no {name}.") from None
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{path} is not a wheel of torch_npu, or is damaged ({describe(error)}).") from error
    if len(content) > _MAX_BYTES:
        raise Error(f"{path} is damaged: its {name} is larger than {_MAX_BYTES // 2**20} MiB.")
    return content.decode(errors="replace")


def _parse_list(text: str, path: Path) -> dict[str, str]:
    listed = {}
    try:
        sections = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        if not sections["supported"]:
            raise ValueError("it is empty")
        for section, (namespace, answer) in _SECTIONS.items():
            for entry in sections.get(section) or []:
                fields = {"func": entry} if isinstance(entry, str) else entry
                is_only_for_sparse = "sparse" in fields and "impl_ns" not in fields
                if not is_only_for_sparse:
                    listed[f"{namespace}::{fields['func'].partition('(')[0]}"] = answer
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = describe(error).splitlines()[0]
        raise Error(f"{path} is damaged: its list of operators cannot be read ({cause}).") from error
    return listed


def placement(call: OperatorCall, support: Support | None) -> str:
    """Returns a call's value in the `npu` column."""
    if call.inner:
        found = {placement(each, support) for each in call.inner.values()}
        return NATIVE if found == {NATIVE} else _worst(found)
    if (known := deviation(call)) and known.kind in (FALLBACK, UNSUPPORTED):
        return known.kind
    if support is None:
        return UNKNOWN
    if "." not in call.operator:  # an autograd Function, whose own calls have rows
        return UNKNOWN if call.skip else DECOMPOSED
    if call.operator in _NPU_EQUIVALENT:
        return support.of(_NPU_EQUIVALENT[call.operator])
    return support.of(call.operator, _arguments(call))


def deviation(call: OperatorCall) -> Deviation | None:
    """Returns the known deviation that a call meets, or that one of its inner calls does."""
    own = deviation_of(call.operator, *(_arguments(call) or ())) or deviation_of("", call.arguments.tensors)
    return next(filter(None, map(deviation, call.inner.values())), own)


def deviations_met(calls: Iterable[OperatorCall]) -> list[dict[str, Any]]:
    """Returns each known deviation that a call on any rank meets, with the operators that do."""
    ours = [(known.code, call.operator) for call in calls if (known := deviation(call))]
    met = dict.fromkeys(pair for part in ranks.all_gather(ours) for pair in part)
    return [
        {key: value for key, value in vars(known).items() if key != "applies"} | {"operators": operators}
        for known in DEVIATIONS
        if (operators := [operator for code, operator in met if code == known.code])
    ]


def _arguments(call: OperatorCall) -> _ArgsAndKwargs | None:
    """Returns None for a call whose tensors were not copied."""
    return None if call.skip and call.arguments.tensors else call.args_and_kwargs()


@contextmanager
def counting_composite_parts(
    calls: Mapping[Signature, OperatorCall], support: Support | None, device: torch.device
) -> Iterator[Counter[Signature]]:
    """Yields how often each of a collector's `calls` was part of a composite that an NPU has a kernel for.

    An NPU never sees those parts. Autograd decomposes a composite before a dispatch mode sees it, so the
    composites are intercepted at autograd's dispatch key.
    """
    parts: Counter[Signature] = Counter()

    def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
        before = Counter({signature: call.count for signature, call in calls.items()})
        result = private.call_kernel(operator, "CompositeImplicitAutograd", args, kwargs)
        parts.update(Counter({signature: call.count for signature, call in calls.items()}) - before)
        return result

    library = torch.library.Library("aten", "IMPL")
    try:
        for name in (f"aten::{each}" for each in _PARTLY_LISTED.split()):
            if support and support.listed.get(name) == NATIVE and device.type in ("cpu", "cuda"):
                library.impl(name, partial(kernel, overload_named(name)), f"Autograd{device.type.upper()}")
        yield parts
    finally:
        del library  # which unregisters its kernels
