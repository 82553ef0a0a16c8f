"""Profiles: the sizes, initial weights, input settings and hyper-parameters of one model."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from thinkomni.errors import ModelError, reraise_as

PROFILE_DIRECTORY = Path(__file__).parent / "profiles"

DEVICES = ("cpu", "cuda")
Mode = Literal["scan", "verdict", "explain", "cascade"]
MODES: tuple[Mode, ...] = ("scan", "verdict", "explain", "cascade")
StageName = Literal["sfa", "afa", "mfr", "joint"]


class Settings(BaseModel):
    """An immutable group of settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def format_validation_error(error: ValidationError) -> str:
    """Format pydantic's first error as one line."""
    first_error = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, first_error["loc"])), first_error["msg"]]))


class Pretrained(Settings):
    source: str  # a Hugging Face Hub repository or a local directory
    revision: Annotated[str | None, AfterValidator(lambda text: text or None)] = None  # None or "" is the latest
    keys: dict[str, str]  # maps a parameter name prefix in this model to that in `source`; the longest match applies
    zeros: tuple[str, ...] = ()  # name suffixes of the parameters that `source` lacks, which are initialised to zero


class PromptText(Settings):
    before_audio: str
    after_audio: str
    before_image: str
    after_image: str
    request: str
    end: str


class FrameHeadShape(Settings):
    width: PositiveInt
    dilations: tuple[PositiveInt, ...]
    dropout: float = Field(ge=0, lt=1)


class CombHeadShape(FrameHeadShape):
    """A frame head that also takes vocoder comb features."""

    combs: PositiveInt  # width of the layers that process the comb features
    # The noise floor of the comb analysis, relative to the clip. It masks inaudible lines.
    floor_db: float | None = Field(default=None, lt=0, exclude_if=lambda level: level is None)
    # As `floor_db`, but with a fixed noise signal, so that the features depend on the alignment of the samples.
    dither_db: float | None = Field(default=None, lt=0, exclude_if=lambda level: level is None)


class Schedule(Settings):
    batch: PositiveInt  # clips per optimiser step, summed over all processes
    micro_batch: PositiveInt = 1
    epochs: PositiveFloat = 1
    steps: PositiveInt | None = None  # overrides `epochs`


class TokenWeights(Settings):
    """The loss weight of a token, by answer part. The defaults give unweighted cross-entropy."""

    rationale: float = 1
    detection: tuple[float, float, float] = (1, 1, 1)  # for real, fake and partial clips
    localization: float = 1
    end: float = 1


class Training(Settings):
    stages: tuple[StageName, ...] = Field(min_length=1)
    schedule: dict[StageName | Literal["cues", "frames"], Schedule]
    decoder_lr: PositiveFloat
    encoder_lr: PositiveFloat
    scratch_lr: PositiveFloat  # for the parameters that have no pretrained weights
    frames_lr: PositiveFloat
    warmup: float = Field(ge=0, le=1)
    weight_decay: float
    lora_rank: PositiveInt
    lora_alpha: PositiveInt
    lora_dropout: float
    acoustic_lora: bool
    rationale_dropout: float = Field(ge=0, le=1)
    token_weights: TokenWeights
    localization_weight: float = Field(ge=0)
    gradient_checkpointing: bool
    qlora: bool
    cache: bool  # store the outputs of frozen encoders on disk; saves time only if clips are used more than once
    validation_clips: PositiveInt
    seed: int


class Profile(Settings):
    name: str
    window_s: float = Field(ge=1, le=30)  # maximum input duration
    pretrained: dict[Literal["thinker", "semantic", "acoustic"], Pretrained] = {}  # `thinker` includes the tokenizer
    scratch: tuple[str, ...]  # name prefixes of the parameters that have no pretrained weights
    # The next four are keyword arguments for the configuration classes of transformers.
    decoder: dict[str, Any]
    semantic: dict[str, Any]
    vision: dict[str, Any]
    acoustic: dict[str, Any]
    acoustic_layers: tuple[int, ...] = Field(min_length=1)  # layers in the weighted sum; 0 is the transformer's input
    acoustic_pad_s: float = 0
    fusion: Literal["safe", "concat"] = "safe"
    image_size: tuple[PositiveInt, PositiveInt]  # spectrogram width and height, in pixels
    frame_head: CombHeadShape | FrameHeadShape | Literal[False]
    rationale: Literal["measured", "free", "none"] = "free"  # training sets it from the manifest, unless it is "none"
    # "authors" has the token boundaries and unsorted spans of their training targets. The default is not serialised, so
    # that the fingerprints of stored profiles do not change.
    grammar: Literal["native", "authors"] = Field(default="native", exclude_if=lambda name: name == "native")
    # A "derived" vocabulary has the bytes, and the most frequent words of the prompt and the training answers.
    vocabulary: Literal["fixed", "derived"] = Field(default="fixed", exclude_if=lambda name: name == "fixed")
    # Whether the Thinker reads the measured cues before it generates a measured rationale.
    cue_input: bool = Field(default=False, exclude_if=lambda is_enabled: not is_enabled)
    group_size: PositiveInt  # default number of weights per GPTQ scale
    prompt: PromptText
    training: Training

    @field_validator("pretrained", mode="before")
    @classmethod
    def _drop_disabled_models(cls, models: Any) -> Any:
        """TOML has no null, so `false` removes an inherited model."""
        return (
            {name: base for name, base in models.items() if base is not False} if isinstance(models, dict) else models
        )

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        layer_count = self.acoustic["num_hidden_layers"]
        layers = list(self.acoustic_layers)
        if layers != sorted(set(layers) & set(range(layer_count + 1))):
            raise ValueError(f"acoustic_layers must be distinct, ascending and from 0 to {layer_count}, got {layers}")
        return self

    @model_validator(mode="after")
    def _check_vocabulary(self) -> Self:
        if self.vocabulary == "derived" and not (self.is_scratch("decoder.") and self.is_scratch("lm_head.")):
            raise ValueError('vocabulary = "derived" requires a Thinker that is not pretrained')
        if self.cue_input and self.vocabulary != "derived":
            raise ValueError(f'cue_input = true requires vocabulary = "derived", got "{self.vocabulary}"')
        return self

    @property
    def has_cue_input(self) -> bool:
        """Cues are measured in the spans of the verdict, so the verdict must precede the rationale."""
        return self.cue_input and self.rationale == "measured" and self.supports_verdict_mode

    @property
    def has_acoustic(self) -> bool:
        return bool({"afa", "joint"} & set(self.training.stages))

    @property
    def has_fixed_acoustic_length(self) -> bool:
        """Whether `acoustic_pad_s` gives every window the same number of frames."""
        return self.acoustic_pad_s >= self.window_s

    @property
    def has_image(self) -> bool:
        return bool({"mfr", "joint"} & set(self.training.stages))

    @property
    def has_frame_head(self) -> bool:
        return self.has_acoustic and bool(self.frame_head)

    @property
    def has_comb_head(self) -> bool:
        return self.has_acoustic and isinstance(self.frame_head, CombHeadShape)

    @property
    def supports_verdict_mode(self) -> bool:
        return self.training.rationale_dropout > 0 or self.rationale == "none"

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The modes that this model was trained for."""
        support = {"scan": self.has_frame_head, "verdict": self.supports_verdict_mode, "cascade": self.has_frame_head}
        return tuple(mode for mode in MODES if support.get(mode, True))

    def is_scratch(self, parameter_name: str) -> bool:
        thinker_prefixes = () if "thinker" in self.pretrained else ("decoder.", "lm_head.")
        return parameter_name.startswith(self.scratch + thinker_prefixes)

    def apply_overrides(self, overrides: dict[str, Any]) -> "Profile":
        """Return a copy with `overrides` merged in recursively."""
        return _validate_profile(_merge_tables(self.model_dump(), overrides), self.name)


def load_profile(name: str | Path) -> Profile:
    """Load a packaged profile by name, or a TOML file by path."""
    return _validate_profile(_read_table(str(name)), str(name))


def _read_table(name: str, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    """`chain` has the profiles that extend `name`, outermost first. `name` is relative to the last of them."""
    directory = chain[-1].parent if chain else Path()
    packaged_names = sorted(path.stem for path in PROFILE_DIRECTORY.glob("*.toml"))
    path = PROFILE_DIRECTORY / f"{name}.toml" if name in packaged_names else directory / name
    if not path.is_file():
        raise ModelError(f"{name}: no such profile; pass a TOML file or one of {', '.join(packaged_names)}")
    if any(map(path.samefile, chain)):
        raise ModelError(f"{chain[0]}: 'extends' forms a cycle: {' -> '.join(map(str, (*chain, path)))}")
    with reraise_as(ModelError, f"{path}: not valid TOML", ValueError):
        table = {"name": path.stem} | tomllib.loads(path.read_text("utf-8-sig"))
    if (base_name := table.pop("extends", None)) is None:
        return table
    if not isinstance(base_name, str):
        raise ModelError(f"{path}: 'extends' must be a profile name or a path, got {base_name!r}")
    return _merge_tables(_read_table(base_name, (*chain, path)), table)


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = base | overrides
    if merged.get("source") != base.get("source") and "revision" not in overrides:
        merged.pop("revision", None)  # it is a commit of the replaced source
    # `Pretrained.keys` is specific to one source, so it is replaced instead of merged.
    for key in base.keys() & overrides.keys() - {"keys"}:
        if isinstance(base[key], dict) and isinstance(overrides[key], dict):
            merged[key] = _merge_tables(base[key], overrides[key])
    return merged


def _validate_profile(table: dict[str, Any], name: str) -> Profile:
    try:
        return Profile.model_validate(table)
    except ValidationError as error:
        raise ModelError(f"profile {name}: {format_validation_error(error)}") from error
