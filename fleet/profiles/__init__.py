"""Profiles. A profile says how the replicas of a pool serve a checkpoint.

Every module and package here is imported, unless its name begins with an underscore, so a new
profile is one new file. `fleet check` imports them all and has to be quick. A profile therefore
imports torch, transformers and vLLM only inside its methods, or in the modules that it names in
`plugins`.
"""

import pkgutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from fleet.models.model import Model
from fleet.models.shape import Shape
from fleet.profiles.selection import Kernels, Target
from fleet.types import DeferralStatus

if TYPE_CHECKING:
    import torch

EVERY_PROFILE: dict[str, Any] = {
    "dtype": "bfloat16",
    "logprobs_mode": "processed_logprobs",
    "generation_config": "vllm",  # not the checkpoint's sampling defaults
    "disable_log_stats": False,  # the NaN flag travels with the statistics
    "weight_transfer_config": {"backend": "fleet"},
    "worker_extension_cls": "fleet.engine.worker.WorkerExtension",
}
"""The engine arguments that the fleet itself depends on."""

PROFILES: dict[str, "Profile"] = {}
"""By the name that a pool gives as its `profile`."""


class Promise(NamedTuple):
    """What one of vLLM's quantization methods does at every reload. The audit holds it to this."""

    conversion: str
    """The method's own function that turns fresh weights into the kernel's format."""
    keeps_kernel: bool
    """False for a method that builds a new kernel at every load."""
    scales: Mapping[str, str] = {}
    """For each tensor of a kept quant config, the layer's tensor that it must equal."""


class Audited(NamedTuple):
    """What a profile's own audit found in one worker."""

    violations: Sequence[tuple[str, str, str]] = ()
    """Each is a layer, one of its attributes, and what is wrong with it."""
    deferrals: Sequence[DeferralStatus] = ()


class Naming(Protocol):
    """Turns a trainer's tensors into those of the checkpoint."""

    tied: dict[str, str]
    """For each tensor that is another one under a second name, that other one."""
    fp32: set[str]
    """Tensors that travel in FP32, whatever the checkpoint stores."""

    def is_weight(self, name: str) -> bool:
        """False for a tensor of the checkpoint that replicas do not load."""

    def is_optional(self, name: str) -> bool:
        """True for a tensor of a tower or a draft head, which a trainer may lack as a whole."""

    def to_checkpoint(
        self, tensors: Iterable[tuple[str, "torch.Tensor"]], *, borrowed: bool
    ) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Rename, split or join. If `borrowed`, taking the next tensor may overwrite the others.

        For a sharded trainer it runs once, on tensors without data. Only those that it computes
        on, or joins, are then gathered at each publish.
        """

    def pack(self, name: str, rows: "torch.Tensor") -> Iterable[tuple[str, "torch.Tensor"]]:
        """Quantize some rows of a tensor that `to_checkpoint` gave, or return them as they are.

        Each result keeps the rows, and has the same columns or a whole fraction of them.
        """


class Profile:
    """`class Mine(Profile, name="mine")` adds a profile. Only `kernels` has no default."""

    name: ClassVar[str]
    kernels: ClassVar[str]
    """What computes the model, for `fleet check` to print."""
    checkpoint: ClassVar[str] = "an unquantized checkpoint, since the trainer sends BF16"
    """What `accepts` asks for, in words."""
    gpus: ClassVar[tuple[str, ...]] = ()
    """`fleet check` says on which of these a replica fits. They are keys of `hardware.GPUS`."""

    peer_gap: ClassVar[float] = 0.25
    """How far the canary's logprobs may lie from those of the pool's other replicas."""
    trainer_gap: ClassVar[float] = 0.3
    """How far they may lie from the trainer's. Quantized weights need more room.

    docs/verify-reloads.md has the noise that both allow for.
    """

    fixed: ClassVar[Mapping[str, Any]] = {}
    """Engine arguments that a config may not change."""
    cuda_defaults: ClassVar[Mapping[str, Any]] = {}
    """Engine arguments on GPUs, which a config may change."""
    sm100: ClassVar[Mapping[str, Any]] = {}
    """Engine arguments that override all others on a replica that lands on Blackwell."""
    cuda_environment: ClassVar[Mapping[str, str]] = {}
    """Environment variables for an engine on GPUs."""

    promises: ClassVar[Mapping[str, Promise]] = {}
    """For each method that the profile selects, by the name of its class."""

    def __init_subclass__(cls, *, name: str) -> None:
        if name in PROFILES:
            raise TypeError(f"{cls.__module__}: there is already a profile named {name}")
        cls.name = name
        PROFILES[name] = cls()

    def find_model(self, name: str, *, for_planning: bool) -> Model | None:
        """The model of this name, if the profile has its own way to find or fetch it.

        Every profile is asked, whichever ones the config uses.
        """
        return None

    def accepts(self, shape: Shape) -> bool:
        """Whether the checkpoint is in a format that this profile serves."""
        return not shape.quantization

    def check_pool(self, key: str, shape: Shape, ranks: int, device: str) -> None:
        """Raise ConfigError if the pool at `key` cannot work. `ranks` is its tensor_parallel."""

    def check_arguments(self, key: str, arguments: Mapping[str, Any], shape: Shape) -> None:
        """Raise ConfigError if an engine argument that the config has at `key` cannot work."""

    def vllm_objection(self, version: str) -> str | None:
        """Why this build of vLLM cannot serve the profile, if it cannot."""
        return None

    def kernels_on(
        self, key: str, shape: Shape, engine: Mapping[str, Any], target: Target
    ) -> Kernels:
        """What the pool at `key` runs on a known GPU. Raise ConfigError if it cannot run there."""
        return Kernels(self.kernels)

    def describe(self, shape: Shape, engine: Mapping[str, Any], device: str) -> list[str]:
        """Further lines for `fleet check`, given a pool's engine arguments."""
        return []

    def plugins(self, shape: Shape) -> list[str]:
        """Modules that each process of the engine imports, to register classes with vLLM."""
        return []

    def naming(self, folder: Path, stored: Collection[str]) -> Naming | None:
        """How to export to the checkpoint in `folder`, which has the tensors named in `stored`.

        None leaves it to transformers. A publish is exported once, so all pools must share this.
        """
        return None

    def audit(self, model: "torch.nn.Module", *, sm100: bool, waived: bool) -> Audited:
        """Further checks of a worker's model, after its start and after every reload.

        `waived` is the pool's `waive_deferral`.
        """
        return Audited()


for _module in pkgutil.iter_modules(__path__):
    if not _module.name.startswith("_"):
        import_module(f"{__name__}.{_module.name}")
